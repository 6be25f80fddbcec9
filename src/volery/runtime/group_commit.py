"""Acknowledging steps once they are on disk, without making the shard wait for it."""

import threading
from collections import deque
from concurrent.futures import Future
from typing import Any

from volery.replay_server.log import Log


class GroupCommit:
    """Syncs a log in a thread of its own. Whatever arrives during one sync shares the next."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._waiting: deque[tuple[int, Future[Any], Any]] = deque()  # the changes it needs, the reply, its value
        self._changed = threading.Condition()
        self._error: Exception | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def when_durable(self, value: Any) -> Future[Any]:
        reply: Future[Any] = Future()
        with self._changed:
            self._waiting.append((self._log.queued, reply, value))
            self._answer()
            self._changed.notify()
        return reply

    def _run(self) -> None:
        while self._error is None:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
            try:
                self._log.sync()
            except Exception as error:  # noqa: BLE001 (every reply fails with it)
                self._error = error
            with self._changed:
                self._answer()

    def _answer(self) -> None:
        while self._waiting and (self._error or self._waiting[0][0] <= self._log.synced):
            _, reply, value = self._waiting.popleft()
            if self._error:
                reply.set_exception(self._error)
            else:
                reply.set_result(value)
