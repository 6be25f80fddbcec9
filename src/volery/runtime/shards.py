"""Serving a shard, and the handle that others reach it by."""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from volery.common import seeds
from volery.common.replay import Request, Samples, ShardStats
from volery.common.spec import Array
from volery.runtime.base import Ending, ShardJob


class ShardServer:
    """After one failed call its memory and its log may disagree, so it fails every later call too."""

    def __init__(self, job: ShardJob) -> None:
        from volery.replay_server.log import Log  # here, so that only shards import numba
        from volery.replay_server.shard import ReplayShard

        self.ending: Ending | None = None
        ReplayShard.compile_kernels(job.layout)
        rng = seeds.generator(job.seed, "shard", job.incarnation)
        log = Log(job.log, job.incarnation) if job.log else None
        self.shard = ReplayShard(job.layout, rng, log, job.min_incarnation)
        if job.priorities:
            self.shard.load_priorities(job.priorities)

    def call(self, method: str, *arguments: Any) -> Any:
        if self.ending:
            raise ConnectionError(f"the shard has failed: {self.ending.summary}")
        try:
            return getattr(self.shard, method)(*arguments)
        except Exception as error:
            self.ending = Ending.of(error)
            raise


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

    def stats(self) -> Future[ShardStats]:
        return self._submit("stats")
