"""Composing each component's own settings into the config of a run."""
