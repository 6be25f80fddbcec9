"""Noticing that the head of a private Ray has died, before a call blocks on it.

A call that needs the head blocks for a minute once that has died, and then Ray ends the calling process.
"""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

import psutil

from volery.runtime.base import RuntimeDied

T = TypeVar("T")

_POLL_EVERY_SECONDS = 0.1


class HeadMonitor:
    """Watches a private Ray's head processes. On any other cluster it checks nothing."""

    def __init__(self, is_private: bool) -> None:
        children = psutil.Process().children() if is_private else []
        self._processes = [
            process for process in children if _is_alive(process) and process.name() in ("gcs_server", "raylet")
        ]

    def check(self) -> None:
        if not all(map(_is_alive, self._processes)):  # no other node will come
            raise RuntimeDied("a process of Ray itself has died. The run can be resumed.")

    def call(self, function: Callable[[], T]) -> T:
        """Returns the result of `function`. Raises RuntimeDied if the head dies first."""
        if not self._processes:
            return function()
        self.check()
        reply: futures.Future[T] = futures.Future()

        def answer() -> None:
            try:
                reply.set_result(function())
            except Exception as error:  # noqa: BLE001 (raised by `result`)
                reply.set_exception(error)

        threading.Thread(target=answer, daemon=True).start()  # a pool's thread would be waited for at exit
        while not futures.wait([reply], _POLL_EVERY_SECONDS).done:
            self.check()
        return reply.result()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
