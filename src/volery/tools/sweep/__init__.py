"""`volery sweep`: a grid or a search of runs, each in a process of its own."""
