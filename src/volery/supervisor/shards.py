"""The supervisor's view of the shards."""

import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar

from volery.common.messages import Heartbeat, RoleReport
from volery.common.replay import ConnectToShard, Shard, ShardStats
from volery.supervisor.workers import Worker

T = TypeVar("T")

_ASK_EVERY_SECONDS = 0.5
_LAST_ANSWER_SECONDS = 5.0


class ShardMonitor:
    """Polls every shard for its statistics. Shards only answer calls, so the answer also serves as a heartbeat."""

    def __init__(
        self,
        workers: list[Worker],
        connect: ConnectToShard,
        on_heartbeat: Callable[[Worker, Heartbeat[RoleReport]], None],
    ) -> None:
        self.stats: list[ShardStats | None] = [None] * len(workers)
        self.connect = connect
        self.latency_seconds: dict[int, float] = {}
        self._workers = workers
        self._on_heartbeat = on_heartbeat
        self._asked: dict[int, tuple[int, float, Future[Any] | None]] = {}  # incarnation, time, reply

    @property
    def directory(self) -> tuple[int | None, ...]:
        return tuple(worker.incarnation if worker.process and worker.heartbeat else None for worker in self._workers)

    @property
    def held(self) -> int:
        return sum(stats.held for stats in self.stats if stats)

    @property
    def damaged(self) -> bool:
        return any(stats.damaged for stats in self.stats if stats)

    @property
    def inserted(self) -> int:
        return sum(stats.inserted for stats in self.stats if stats)

    def poll(self) -> list[tuple[Worker, int]]:
        """Returns the restarted shards that have just begun to serve, each with the number of steps that it lost."""
        replaced = []
        for index, worker in enumerate(self._workers):
            if worker.process is None or worker.location is None:
                continue
            incarnation, asked_at, reply = self._asked.get(index, (0, 0.0, None))
            due = reply is None and time.monotonic() - asked_at >= _ASK_EVERY_SECONDS
            if due or incarnation != worker.incarnation:
                asked_at, reply = time.monotonic(), self.connect(index, worker.incarnation).health()
                if worker.heartbeat:  # the first call waits for it to start
                    reply.add_done_callback(partial(self._note_latency, index, asked_at))
            if reply and reply.done():
                if not reply.exception():
                    old, (new, heartbeat) = self.stats[index], reply.result()
                    if old and worker.heartbeat is None:
                        replaced.append((worker, max(0, old.inserted - new.inserted)))
                    self.stats[index] = new
                    self._on_heartbeat(worker, heartbeat)
                reply = None
            self._asked[index] = worker.incarnation, asked_at, reply
        return replaced

    def refresh(self) -> None:
        """Wait briefly for the latest figures, for the run's last status."""
        replies = {index: self.connect(index, number).health() for index, number in enumerate(self.directory) if number}
        answered, _ = futures.wait(replies.values(), timeout=_LAST_ANSWER_SECONDS)
        for index, reply in replies.items():
            if reply in answered and not reply.exception():
                self.stats[index] = reply.result()[0]

    def _note_latency(self, index: int, asked_at: float, _: object) -> None:
        """Called from Ray's thread, so the dict is replaced and not changed."""
        self.latency_seconds = self.latency_seconds | {index: time.monotonic() - asked_at}


class ShardBroadcast(Generic[T]):
    """One call to every shard, repeated after a shard's restart until each has answered."""

    def __init__(self, shards: ShardMonitor, call: Callable[[int, Shard], Future[T]]) -> None:
        self._shards = shards
        self._call = call
        self._attempts: dict[int, tuple[int, Future[T]]] = {}
        self._answers: dict[int, T] = {}

    def poll(self) -> list[T] | None:
        directory = self._shards.directory
        for index, incarnation in enumerate(directory):
            if index in self._answers or incarnation is None:
                continue
            if self._attempts.get(index, (None,))[0] != incarnation:
                self._attempts[index] = incarnation, self._call(index, self._shards.connect(index, incarnation))
            if self._attempts[index][1].done():
                _, reply = self._attempts.pop(index)
                if not reply.exception():
                    self._answers[index] = reply.result()
        return (
            [self._answers[index] for index in range(len(directory))] if len(self._answers) == len(directory) else None
        )
