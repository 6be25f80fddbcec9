"""The parts that algorithms build their networks from."""
