"""Turning Ctrl-C, SIGTERM and a closed terminal into a request to stop."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopSignals:
    """A context manager that sets `received` at the first stop signal. A second Ctrl-C raises KeyboardInterrupt."""

    def __init__(self, interrupting: bool = False, on_interrupt: Callable[[], None] = lambda: None) -> None:
        """With `interrupting`, any signal raises KeyboardInterrupt at once. `on_interrupt` is called before that."""
        self._interrupting, self._on_interrupt = interrupting, on_interrupt
        self.received = False
        self.is_from_system = False
        """Whether it was SIGTERM or SIGHUP, which job systems send before they start a job again."""
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.getsignal(number) for number in _SIGNALS}
            if self._previous[signal.SIGHUP] == signal.SIG_IGN:  # under nohup
                del self._previous[signal.SIGHUP]
        _active.append(self)
        self.install()
        return self

    def install(self) -> None:
        """Call again once Ray has started, as it installs a SIGTERM handler of its own."""
        for number in self._previous:
            signal.signal(number, self._handle)

    def __exit__(self, *_: object) -> None:
        _active.remove(self)
        self.uninstall()

    def uninstall(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGHUP:
            leave_closed_terminal()
        if self._interrupting or (self.received and number == signal.SIGINT):
            self._on_interrupt()
            raise KeyboardInterrupt
        self.received, self.is_from_system = True, number != signal.SIGINT


def leave_closed_terminal() -> None:
    """Redirects stdout and stderr to /dev/null if their terminal has closed, as every `print` would then raise."""
    for descriptor in 1, 2:
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


_active: list[StopSignals] = []
_forking = threading.local()


def _before_fork() -> None:
    """A signal that reached the child before it had its own handlers would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS if _active else ())


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """A simulator that an environment forks must end when it is terminated."""
    for signals in reversed(_active):
        signals.uninstall()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
