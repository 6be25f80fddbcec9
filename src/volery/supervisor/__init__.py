"""Keeping a run alive: grants, restarts, checkpoints, commands, and its start and end."""
