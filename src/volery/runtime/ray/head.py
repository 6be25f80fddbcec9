"""Outliving the head of a private Ray.

A call that needs the head blocks for a minute once that has died, and then Ray ends the calling process.
"""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

import psutil

from volery.runtime.base import RuntimeDied

T = TypeVar("T")

_LOOK_EVERY_SECONDS = 0.1


class HeadMonitor:
    def __init__(self, is_private: bool) -> None:
        own = psutil.Process().children() if is_private else []
        self._processes = [
            process for process in own if _is_alive(process) and process.name() in ("gcs_server", "raylet")
        ]

    def check(self) -> None:
        if not all(map(_is_alive, self._processes)):  # no other node will come
            raise RuntimeDied("a process of Ray itself has died. The run can be resumed.")

    def ask(self, call: Callable[[], T]) -> T:
        """The call's result, or RuntimeDied."""
        if not self._processes:
            return call()
        self.check()
        reply: futures.Future[T] = futures.Future()

        def answer() -> None:
            try:
                reply.set_result(call())
            except Exception as error:  # noqa: BLE001 (raised by `result`)
                reply.set_exception(error)

        threading.Thread(target=answer, daemon=True).start()  # a pool's thread would be waited for at exit
        while not futures.wait([reply], _LOOK_EVERY_SECONDS).done:
            self.check()
        return reply.result()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
