"""Sending a run to W&B or MLflow, from a process that only reads the run's folder."""
