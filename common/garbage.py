"""Keeping Python's search for reference cycles away from the million objects that imports make."""

import gc

_USUAL = gc.get_threshold()


def collect_seldom() -> None:
    """Until `settle`. That saves a quarter of the time of importing torch."""
    gc.set_threshold(100_000, *_USUAL[1:])


def settle() -> None:
    """What exists by now is never searched again."""
    gc.freeze()
    gc.set_threshold(*_USUAL)
