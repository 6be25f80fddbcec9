"""Serving a shard, and the handle that others reach it by."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from volery.common import seeds
from volery.common.messages import Heartbeat, Report, Usage
from volery.common.replay import Request, Samples, ShardStats
from volery.common.spec import Array
from volery.runtime.base import Ending, ShardJob


class ShardServer:
    """After one failed call its memory and its log may disagree, so it fails every later call too."""

    def __init__(self, job: ShardJob, own_process: bool = False) -> None:
        from volery.replay_server.log import Log  # here, so that only shards import numba
        from volery.replay_server.shard import ReplayShard

        self.ending: Ending | None = None
        ReplayShard.compile_kernels(job.layout)
        rng = seeds.generator(job.seed, "shard", job.incarnation)
        log = Log(job.log, job.incarnation) if job.log else None
        self.shard = ReplayShard(job.layout, rng, log, job.min_incarnation)
        if job.priorities:
            self.shard.load_priorities(job.priorities)
        self._own_process = own_process
        self._beats = itertools.count(1)
        self._started_at, self._working_seconds = time.monotonic(), 0.0

    def call(self, method: str, *arguments: Any) -> Any:
        if self.ending:
            raise ConnectionError(f"the shard has failed: {self.ending.summary}")
        if method == "health":
            return (stats := self.call("stats")), self._heartbeat(stats)
        called_at = time.monotonic()
        try:
            return getattr(self.shard, method)(*arguments)
        except Exception as error:
            self.ending = Ending.of(error)
            raise
        finally:
            self._working_seconds += time.monotonic() - called_at

    def _heartbeat(self, stats: ShardStats) -> Heartbeat[Report]:
        idle_seconds = time.monotonic() - self._started_at - self._working_seconds
        return Heartbeat[Report](
            beat=next(self._beats),
            waiting_on=None,
            seconds={"working": self._working_seconds, "idle": idle_seconds},
            report=Report(progress=stats.served),
            usage=Usage.now() if self._own_process else None,
        )


def completed(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:  # noqa: BLE001 (the caller finds it in the future)
        future.set_exception(error)
    return future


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

    def save(self, path: Path | None) -> Future[None]:
        return self._submit("save", path)

    def health(self) -> Future[tuple[ShardStats, Heartbeat[Report]]]:
        return self._submit("health")
