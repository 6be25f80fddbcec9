"""Estimating the memory that a run needs, and refusing one that cannot fit."""
