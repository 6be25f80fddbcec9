"""Every role in turn, in this process. No result depends on the time, so on a CPU a seed decides everything."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from volery.common.board import Store
from volery.common.replay import Shard
from volery.runtime.base import Ending, Location, RoleJob, ShardJob
from volery.runtime.host import Host
from volery.runtime.shards import ShardHandle, ShardServer, completed

_STEPS_PER_TURN = 32


class _Process:
    def __init__(self) -> None:
        self.location: Location | None = Location(socket.gethostname(), os.getpid())
        self.ending: Ending | None = None
        self.host: Host | None = None
        self.server: ShardServer | None = None

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 (the supervisor decides what follows, as it does for a process)
            self.ending = Ending.of(error)

    def poll(self) -> Ending | None:
        return self.server.ending if self.server else self.ending

    def kill(self) -> None:
        with self.guard():
            if self.host:
                self.host.role.close()
            if self.server:
                self.server.shard.close()
        self.host = self.server = None


class InlineRuntime:
    def __init__(self, store: Store, interrupted: Callable[[], bool]) -> None:
        """While `interrupted`, turns are cut short, so that a slow environment does not hold up a stop."""
        self.store = store
        self._interrupted = interrupted
        self._processes: dict[int, _Process] = {}

    def launch(self, job: RoleJob | ShardJob) -> _Process:
        self._processes = {number: p for number, p in self._processes.items() if p.host or p.server}
        process = self._processes[job.incarnation] = _Process()
        with process.guard():
            if isinstance(job, ShardJob):
                process.server = ShardServer(job)
            else:
                process.host = Host(job, self.store, self.connect, clock=lambda: 0.0)
        return process

    def connect(self, index: int, incarnation: int) -> Shard:
        return ShardHandle(partial(completed, self._call, incarnation))

    def advance(self, seconds: float) -> None:
        worked = False
        for process in self._processes.values():
            if process.host and not process.ending:
                with process.guard():
                    worked |= self._turn(process.host)
        if not worked:  # as while a restart is held back
            time.sleep(min(seconds, 0.001))

    def _turn(self, host: Host) -> bool:
        host.sync()
        worked = False
        for _ in range(_STEPS_PER_TURN):
            if host.step() is None:
                worked = True
            elif host.board.urgent:
                host.sync()
            else:
                break
            if self._interrupted():
                break
        host.sync()
        return worked

    def _call(self, incarnation: int, method: str, *arguments: Any) -> Any:
        if (server := self._processes[incarnation].server) is None:
            raise ConnectionError("the shard is gone")
        return server.call(method, *arguments)


@contextlib.contextmanager
def inline_runtime(store: Store, threads: int, interrupted: Callable[[], bool]) -> Iterator[InlineRuntime]:
    """The caller's thread count and random state are put back afterwards."""
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(devices=[]):
            yield InlineRuntime(store, interrupted)
    finally:
        torch.set_num_threads(previous)
