"""Serving a shard, and the handle that others reach it by."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from volery.common import seeds
from volery.common.messages import Heartbeat, Report, Usage
from volery.common.replay import Request, Samples, ShardStats
from volery.common.spec import Array
from volery.common.storage import Storage
from volery.replay_server.log import Log
from volery.runtime.base import Ending, ShardJob
from volery.runtime.group_commit import GroupCommit

_NEED_NO_SYNC = "sample", "reprioritize"


class ShardServer:
    """After one failed call its memory and its log may disagree, so it fails every later call too."""

    def __init__(self, job: ShardJob, own_process: bool = False) -> None:
        from volery.replay_server.shard import ReplayShard  # here, so that only shards import numba

        self.ending: Ending | None = None
        ReplayShard.compile_kernels(job.layout)
        rng = seeds.generator(job.seed, "shard", job.incarnation)
        log = Log(job.log, job.incarnation) if job.log else None
        self.shard = ReplayShard(job.layout, rng, log, job.min_incarnation)
        if job.priorities:
            self.shard.load_priorities(job.priorities)
        self._own_process = own_process
        self._commit = GroupCommit(log) if log and own_process else None
        self._beats = itertools.count(1)
        self._started_at, self._working_seconds = time.monotonic(), 0.0

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """An answer that counts steps waits until they are durable. Inline, where no result may depend on the time,
        the call itself waits."""
        reply: Future[Any] = Future()
        if self.ending:
            reply.set_exception(ConnectionError(f"the shard has failed: {self.ending.summary}"))
            return reply
        called_at = time.monotonic()
        try:
            value = self._health() if method == "health" else getattr(self.shard, method)(*arguments)
            if self._commit and method not in _NEED_NO_SYNC:
                reply = self._commit.when_durable(value)
            else:
                if not self._commit:
                    self.shard.sync()
                reply.set_result(value)
        except Exception as error:  # noqa: BLE001 (the caller finds it in the future)
            reply.set_exception(error)
        self._working_seconds += time.monotonic() - called_at
        reply.add_done_callback(self._note_failure)
        return reply

    def _note_failure(self, reply: Future[Any]) -> None:
        if isinstance(error := reply.exception(), Exception) and not self.ending:
            self.ending = Ending.of(error)

    def _health(self) -> tuple[ShardStats, Heartbeat[Report]]:
        stats = self.shard.stats()
        idle_seconds = time.monotonic() - self._started_at - self._working_seconds
        return stats, Heartbeat[Report](
            beat=next(self._beats),
            waiting_on=None,
            seconds={"working": self._working_seconds, "idle": idle_seconds},
            report=Report(progress=stats.served),
            usage=Usage.now() if self._own_process else None,
        )


class ShardHandle:
    """A `volery.common.replay.Shard` over a function that sends a method's name and arguments to its server."""

    def __init__(self, submit: Callable[..., Future[Any]]) -> None:
        self._submit = submit

    def insert(self, chunk: bytes) -> Future[str | None]:
        return self._submit("insert", chunk)

    def sample(self, request: Request) -> Future[Samples]:
        return self._submit("sample", request)

    def reprioritize(self, keys: Array, errors: Array) -> None:
        self._submit("reprioritize", keys, errors)

    def retire(self, slot: int, incarnation: int) -> Future[int]:
        return self._submit("retire", slot, incarnation)

    def save(self, file: Storage | None) -> Future[None]:
        return self._submit("save", file)

    def health(self) -> Future[tuple[ShardStats, Heartbeat[Report]]]:
        return self._submit("health")
