"""Turning Ctrl-C and SIGTERM into a request to stop."""

import signal
import threading
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopSignals:
    """The first signal asks for a clean stop. A second Ctrl-C does not wait for it."""

    def __init__(self) -> None:
        self.received = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.getsignal(number) for number in _SIGNALS}
            if self._previous[signal.SIGHUP] == signal.SIG_IGN:  # under nohup
                del self._previous[signal.SIGHUP]
        self.install()
        return self

    def install(self) -> None:
        """Call again once Ray has started, as it installs a SIGTERM handler of its own."""
        for number in self._previous:
            signal.signal(number, self._handle)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = True
