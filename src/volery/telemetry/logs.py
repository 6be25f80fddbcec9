"""Where Volery's log messages go while a run lasts."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from volery.common.files import writing

_LOGGER = logging.getLogger("volery")


class _FileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the write that ends the run, and not by every message about it."""


def file_handler(path: Path) -> logging.Handler:
    with writing(path):
        handler = _FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    return handler


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    level, propagate = _LOGGER.level, _LOGGER.propagate
    _LOGGER.setLevel(logging.DEBUG)
    _LOGGER.propagate = False
    _LOGGER.addHandler(handler)
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)
        _LOGGER.setLevel(level)
        _LOGGER.propagate = propagate
        with contextlib.suppress(OSError):
            handler.close()
