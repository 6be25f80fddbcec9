"""Every role in turn, in this process. No result depends on the time, so on a CPU a seed decides everything."""

import contextlib
import logging
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from volery.common.replay import Shard
from volery.common.roles import Clock, seeded_rng
from volery.common.store import Store
from volery.runtime.base import ExitStatus, ProcessLocation, RoleJob, ShardJob
from volery.runtime.role_runner import RoleRunner
from volery.runtime.shard_server import ShardHandle, ShardServer

_STEPS_PER_TURN = 32

logger = logging.getLogger(__name__)


class _Process:
    """A `Process` that is only an object in this one."""

    def __init__(self, name: str, seed: int) -> None:
        self.name = name
        self.location: ProcessLocation | None = ProcessLocation(socket.gethostname(), os.getpid())
        self.exit_status: ExitStatus | None = None
        self.runner: RoleRunner | None = None
        self.server: ShardServer | None = None
        self._random_state = torch.Generator().manual_seed(seed).get_state()

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Like a process, it has torch's generator and threads to itself: an environment may set them."""
        torch.set_rng_state(self._random_state)
        threads = torch.get_num_threads()
        try:
            yield
        except (Exception, SystemExit) as error:  # noqa: BLE001 (the supervisor decides what follows)
            self.exit_status = ExitStatus.from_error(error)
        finally:
            self._random_state = torch.get_rng_state()
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)

    def poll(self) -> ExitStatus | None:
        return self.server.exit_status if self.server else self.exit_status

    def last_output(self) -> str:
        return ""  # it prints to the terminal

    def kill(self) -> None:
        with self.isolated():
            if self.runner:
                self.runner.close()
            if self.server:
                self.server.shard.close()
        self.runner = self.server = None


class InlineRuntime:
    """A `Runtime` that steps every role in turn, in this process."""

    def __init__(self, store: Store, seed: int, interrupted: Callable[[], bool]) -> None:
        """While `interrupted`, turns are cut short, so that a slow environment does not hold up a stop."""
        self.store = store
        self._seed = seed
        self.clock: Clock = lambda: 0.0
        self._interrupted = interrupted
        self._processes: dict[int, _Process] = {}
        self._stepping: tuple[str, float] | None = None  # who, and since when

    def launch(self, job: RoleJob | ShardJob) -> _Process:
        self._processes = {number: p for number, p in self._processes.items() if p.runner or p.server}
        seed = int(seeded_rng(self._seed, "torch", job.incarnation).integers(2**63))
        process = self._processes[job.incarnation] = _Process(job.name, seed)
        with process.isolated():
            if isinstance(job, ShardJob):
                process.server = ShardServer(job)
            else:
                process.runner = RoleRunner(job, self.store, self.connect, self.clock)
        return process

    def close(self) -> None:
        self.store.close()

    def connect(self, index: int, incarnation: int) -> Shard:
        return ShardHandle(partial(self._call, incarnation))

    def advance(self, seconds: float) -> None:
        worked = False
        for process in self._processes.values():
            if process.runner and not process.exit_status:
                with process.isolated():
                    worked |= self._turn(process.name, process.runner)
                process.runner.sync()
        self._stepping = None
        if not worked:  # as while a restart is held back
            time.sleep(min(seconds, 0.001))

    def _turn(self, name: str, runner: RoleRunner) -> bool:
        runner.sync()
        worked = False
        for _ in range(_STEPS_PER_TURN):
            self._stepping = name, time.monotonic()
            if runner.step() is None:
                worked = True
            elif runner.store.needs_sync:
                runner.sync()
            else:
                break
            if self._interrupted():
                break
        return worked

    def warn_of_hangs(self, hang_seconds: float, thread: int, ended: threading.Event) -> None:
        """Runs in a thread of its own. A role that hangs inline cannot be restarted, but it can be named."""
        while not ended.wait(hang_seconds):
            if (stepping := self._stepping) and (seconds := time.monotonic() - stepping[1]) > hang_seconds:
                place = "".join(traceback.format_stack(sys._current_frames()[thread], limit=3)).rstrip()
                logger.warning("%s has not returned for %.0f s. It is at:\n%s", stepping[0], seconds, place)

    def _call(self, incarnation: int, method: str, *arguments: Any) -> Future[Any]:
        if (process := self._processes.get(incarnation)) and process.server:
            return process.server.call(method, *arguments)
        gone: Future[Any] = Future()
        gone.set_exception(ConnectionError("the shard is gone"))
        return gone


@contextlib.contextmanager
def inline_runtime(
    store: Store, threads: int, hang_seconds: float, seed: int, interrupted: Callable[[], bool]
) -> Iterator[InlineRuntime]:
    """The caller's thread count and random state are put back afterwards."""
    runtime, ended = InlineRuntime(store, seed, interrupted), threading.Event()
    threading.Thread(
        target=runtime.warn_of_hangs, args=(hang_seconds, threading.get_ident(), ended), daemon=True
    ).start()
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(devices=[]):
            yield runtime
    finally:
        ended.set()
        torch.set_num_threads(previous)
