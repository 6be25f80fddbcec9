"""Stepping environments with a policy: for replay, and for evaluation."""
