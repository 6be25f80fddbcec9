"""Demonstrations: reading NumPy files and Minari datasets, and reading and writing Volery's own format."""
