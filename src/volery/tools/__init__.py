"""The tools around a run: checking an environment, evaluation, export, reports, sweeps and cluster jobs."""
