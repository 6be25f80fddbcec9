"""What is done to a run from outside it."""
