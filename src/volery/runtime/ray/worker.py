"""What runs inside each Ray actor."""

import asyncio
import contextlib
import faulthandler
import logging
import os
import socket
import sys
import time
from collections.abc import Mapping
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Any

import ray

from volery.common import garbage, working_directory
from volery.common.errors import RunFailed
from volery.common.secrets import LogFormatter, hidden, remember
from volery.common.storage import Storage
from volery.runtime.base import Ending, Job, Location, RoleJob, ShardJob
from volery.runtime.patience import LONGEST_PAUSE_SECONDS
from volery.runtime.ray.links import Links
from volery.runtime.shard_server import ShardServer


class Worker:
    """Failures are returned as an `Ending`, so that the user's traceback arrives without Ray's around it."""

    def __init__(self) -> None:
        garbage.collect_seldom()
        working_directory.screen(str(Path.cwd())).is_open = True  # it is on the path only if the supervisor uses it
        self._ending: Ending | None = None

    def locate(self) -> tuple[Location, str]:
        return Location(socket.gethostname(), os.getpid()), ray.get_runtime_context().get_node_id()

    def start(self, job: Job, links: Links, environment: Mapping[str, str]) -> Ending | None:
        """A shard returns once it can serve. Any other role runs here until it ends."""
        try:
            os.environ.update(environment)
            if not job.folder.holds_run:
                raise RunFailed(
                    f"{socket.gethostname()} does not have {job.folder.path}. Every node needs it at the same path."
                )
            _send_output_to(job.folder.log(job.name))
            self._host(job, links)
        except Exception as error:  # noqa: BLE001
            self._ending = Ending.of(error)
        return self._ending

    def check(self) -> Ending | None:
        return self._ending

    def _host(self, job: Job, links: Links) -> None:
        assert isinstance(job, RoleJob)
        _run(job, links)


class ShardWorker(Worker):
    """Ray runs it in an event loop, where an answer can wait for the disk while other calls are served."""

    _server: ShardServer | None = None

    def check(self) -> Ending | None:
        return self._server.ending if self._server else self._ending

    def _host(self, job: Job, links: Links) -> None:
        assert isinstance(job, ShardJob)
        self._server = ShardServer(job, own_process=True)
        garbage.settle()

    async def call(self, method: str, *arguments: Any) -> Any:
        if self._server is None:
            raise ConnectionError("the shard did not start")
        reply = self._server.call(method, *arguments)
        return reply.result() if reply.done() else await asyncio.wrap_future(reply)


class _Notes(logging.Handler):
    """Keeps a role's few messages for its heartbeat, so that they reach the user's terminal."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if len(self.messages) < 8:
            self.messages.append((record.levelno, hidden(record.getMessage())[:500]))


def _send_output_to(log: Storage) -> None:
    """Whatever this process prints, the trace of a crash included."""
    with contextlib.closing(log.appender()) as file:
        for stream in sys.stdout, sys.stderr:
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    faulthandler.enable(all_threads=False)
    (handler := logging.StreamHandler()).setFormatter(LogFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("volery").setLevel(logging.INFO)


def _run(job: RoleJob, links: Links) -> None:
    import torch

    from volery.config.sizing import learner_threads
    from volery.runtime.host import Host

    remember(job.experiment.config.model_dump(mode="json"))
    torch.set_num_threads(learner_threads(job.experiment) if job.role == "learner" else 1)
    if job.role == "evaluator":
        os.nice(5)  # it takes no core that training wants
    logging.getLogger("volery").addHandler(notes := _Notes())
    host = Host(job, links.open_store(), links.connect, time.monotonic, notes.messages, own_process=True)
    garbage.settle()
    try:
        # So that the log shows where a hung role was.
        watch = partial(faulthandler.dump_traceback_later, 0.8 * job.experiment.config.recovery.hang_seconds)
        for pause in host.pauses(watch):
            if isinstance(pause, futures.Future):
                futures.wait([pause], LONGEST_PAUSE_SECONDS)
            elif pause:
                time.sleep(pause)
    finally:
        faulthandler.cancel_dump_traceback_later()
        host.close()
