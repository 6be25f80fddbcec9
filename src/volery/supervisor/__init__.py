"""Keeping a run alive: step quotas, restarts, checkpoints, commands, and its start and end."""
