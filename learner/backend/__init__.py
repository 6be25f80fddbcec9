"""Precision, parameter layout and graph capture, shared by every algorithm."""
