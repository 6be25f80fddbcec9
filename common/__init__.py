"""Data types, protocols and the wire format that every other package shares."""
