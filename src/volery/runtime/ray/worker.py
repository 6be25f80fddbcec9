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
from typing import TYPE_CHECKING, Any

import ray

from volery.common import working_directory
from volery.common.errors import RunFailed, UserError
from volery.common.machine import defer_gc, freeze_gc
from volery.common.secrets import RedactingFormatter, redact_text, register_secrets
from volery.common.user_code import UserCodeExited
from volery.runtime.base import MAX_POLL_SECONDS, ExitStatus, Job, ProcessLocation, RoleJob, ShardJob
from volery.runtime.ray.connections import Connections
from volery.runtime.shard_server import ShardServer

if TYPE_CHECKING:
    from volery.actors.env_factory import EnvFactory, EnvInfo


class RayWorker:
    """The Ray actor that runs one role. It returns failures as an `ExitStatus`, so tracebacks lack Ray's frames."""

    def __init__(self) -> None:
        defer_gc()
        working_directory.restrict_imports(
            str(Path.cwd())
        ).is_open = True  # it is on the path only if the supervisor uses it
        self._exit_status: ExitStatus | None = None
        self._output = contextlib.ExitStack()

    def locate(self) -> tuple[ProcessLocation, str]:
        return ProcessLocation(socket.gethostname(), os.getpid()), ray.get_runtime_context().get_node_id()

    def probe(
        self, factory: "EnvFactory", count: int, index: int, environment: Mapping[str, str]
    ) -> "EnvInfo | Exception":
        os.environ.update(environment)
        try:
            return factory.probe_and_keep(count, index)
        except (UserError, UserCodeExited) as error:
            return UserError(str(error))

    def close_envs(self) -> None:
        from volery.actors.env_factory import close_kept_envs

        close_kept_envs()

    def start(self, job: Job, connections: Connections, environment: Mapping[str, str]) -> ExitStatus | None:
        """A shard returns once it can serve. Any other role runs here until it ends."""
        try:
            os.environ.update(environment)
            if not job.folder.holds_run:
                raise RunFailed(
                    f"{socket.gethostname()} does not find {job.folder.path}. Every node needs the same path or bucket."
                )
            _send_output_to(self._output.enter_context(job.folder.log(job.name).output()))
            self._run_job(job, connections)
        except Exception as error:  # noqa: BLE001
            self._exit_status = ExitStatus.from_error(error)
            self._output.close()
        return self._exit_status

    def check(self) -> ExitStatus | None:
        return self._exit_status

    def _run_job(self, job: Job, connections: Connections) -> None:
        assert isinstance(job, RoleJob)
        _run(job, connections)


class RayShardWorker(RayWorker):
    """The Ray actor of a shard. It is async, so an answer can wait for storage while other calls are served."""

    _server: ShardServer | None = None

    def check(self) -> ExitStatus | None:
        return self._server.exit_status if self._server else self._exit_status

    def _run_job(self, job: Job, connections: Connections) -> None:
        assert isinstance(job, ShardJob)
        self._server = ShardServer(job, own_process=True)
        freeze_gc()

    async def call(self, method: str, *arguments: Any) -> Any:
        if self._server is None:
            raise ConnectionError("the shard did not start")
        reply = self._server.call(method, *arguments)
        return reply.result() if reply.done() else await asyncio.wrap_future(reply)


class _HeartbeatLogHandler(logging.Handler):
    """Keeps a role's few messages for its heartbeat, so that they reach the user's terminal."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if len(self.messages) < 8:
            self.messages.append((record.levelno, redact_text(record.getMessage())[:500]))


def _send_output_to(descriptor: int) -> None:
    """Redirects all that this process prints, the traceback of a crash included."""
    for stream in sys.stdout, sys.stderr:
        stream.flush()
        os.dup2(descriptor, stream.fileno())
    faulthandler.enable(all_threads=False)
    (handler := logging.StreamHandler()).setFormatter(RedactingFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("volery").setLevel(logging.INFO)


def _run(job: RoleJob, connections: Connections) -> None:
    import torch

    from volery.config.sizing import learner_threads
    from volery.runtime.role_runner import RoleRunner

    register_secrets(job.experiment.config.model_dump(mode="json"))
    torch.set_num_threads(learner_threads(job.experiment) if job.role == "learner" else 1)
    if job.role == "evaluator":
        os.nice(5)  # it takes no core that training wants
    logging.getLogger("volery").addHandler(log_messages := _HeartbeatLogHandler())
    runner = RoleRunner(
        job, connections.open_store(), connections.connect, time.monotonic, log_messages.messages, own_process=True
    )
    freeze_gc()
    try:
        # So that the log shows where a hung role was.
        watch = partial(faulthandler.dump_traceback_later, 0.8 * job.experiment.config.recovery.hang_seconds)
        for pause in runner.run(watch):
            if isinstance(pause, futures.Future):
                futures.wait([pause], MAX_POLL_SECONDS)
            elif pause:
                time.sleep(pause)
    finally:
        faulthandler.cancel_dump_traceback_later()
        runner.close()
