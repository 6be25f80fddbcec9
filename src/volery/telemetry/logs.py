"""Where Volery's log messages go while a run lasts."""

import contextlib
import logging
from collections.abc import Iterator

from volery.common.errors import RunFailed
from volery.common.secrets import LogFormatter
from volery.common.storage import Storage

_LOGGER = logging.getLogger("volery")


class FileHandler(logging.Handler):
    def __init__(self, file: Storage) -> None:
        super().__init__()
        self.setFormatter(LogFormatter())
        self._file = file.appender()

    def emit(self, record: logging.LogRecord) -> None:
        # A full disk is reported once, by the write that ends the run, and not by every message about it.
        with contextlib.suppress(RunFailed):
            self._file.append(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        self._file.close()
        super().close()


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
        handler.close()
