"""Comparing runs: a page of curves, and the table for a paper."""
