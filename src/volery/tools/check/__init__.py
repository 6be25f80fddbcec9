"""Trying an environment before a run depends on it."""
