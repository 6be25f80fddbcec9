"""The run folder: its manifest, checkpoints, policies, status, lease and commands."""
