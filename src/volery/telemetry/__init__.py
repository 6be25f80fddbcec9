"""The metric table, and the places that it is shown: Prometheus, files and the terminal."""
