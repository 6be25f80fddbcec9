"""The config of a run: merging its settings from all sources, and checking them."""
