"""Targets and losses, as small stateless functions."""
