"""One role's Ray actor, and finding out how it ended."""

import contextlib
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import ray

from volery.runtime.base import HEARTBEAT_SECONDS, ExitStatus, ProcessLocation, RoleJob, RuntimeDied, ShardJob
from volery.runtime.ray.connections import Connections
from volery.runtime.ray.head import HeadMonitor
from volery.runtime.resources import Nodes, Placement

_LAST_OUTPUT_BYTES = 4_000


def live_nodes() -> Nodes:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


class RayProcess:
    """A `Process` on Ray. It has no Ray actor until the scheduler starts one."""

    def __init__(self, job: RoleJob | ShardJob, placement: Placement, head: HeadMonitor) -> None:
        self.job = job
        self.placement = placement
        self.location: ProcessLocation | None = None
        self.actor: Any = None
        self.exit_status: ExitStatus | None = None
        self._head = head
        self._log = job.folder.log(job.name)
        self._log_start = self._log_size()

    def start(self, actor: Any, connections: Connections, environment: Mapping[str, str]) -> None:
        self.actor = actor
        self._located: Future[tuple[ProcessLocation, str]] = actor.locate.remote().future()
        self._reply: Future[ExitStatus | None] = actor.start.remote(self.job, connections, environment).future()
        self._asked_at = time.monotonic()

    def poll(self) -> ExitStatus | None:
        if self.actor is None:
            return self.exit_status
        if self.location is None and self._located.done() and not self._located.exception():
            self.location, self.placement.node = self._located.result()
        if not self._reply.done():
            return None
        error = self._reply.exception()
        # "Unavailable" means that Ray does not know yet. Asking again tells a dead process from a lost node.
        if error and not isinstance(error, ray.exceptions.ActorUnavailableError):
            return self._death(error)
        exit_status = None if error else self._reply.result()
        if exit_status is None and time.monotonic() - self._asked_at >= HEARTBEAT_SECONDS:
            self._reply, self._asked_at = self.actor.check.remote().future(), time.monotonic()
        return exit_status

    def withdraw(self) -> None:
        """Kills its Ray actor, so that the scheduler can start another."""
        actor, self.actor, self.placement.node = self.actor, None, None
        if actor is not None:
            with contextlib.suppress(RuntimeDied):  # and the actor with it
                self._head.call(lambda: ray.kill(actor))

    def kill(self) -> None:
        self.withdraw()
        self.exit_status = ExitStatus("displaced", "another role needed its place on the cluster")

    def last_output(self) -> str:
        if self._log.outage or not (size := self._log_size()):
            return ""
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, size - _LAST_OUTPUT_BYTES))
            return f"The end of {self._log}:\n{file.read().decode(errors='replace')}"

    def _log_size(self) -> int:
        try:
            return 0 if self._log.outage else self._log.stat().st_size
        except FileNotFoundError:
            return 0

    def _death(self, error: BaseException) -> ExitStatus:
        if self.placement.node and self.placement.node not in self._head.call(live_nodes):
            return ExitStatus("node_lost", "its node was lost")
        if isinstance(error, ray.exceptions.RayTaskError):  # such as a job that cannot be imported there
            return ExitStatus("error", f"{type(error.cause).__name__}: {error.cause}", str(error))
        for_memory = isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error)
        summary = (
            "Ray killed it, as its machine was low on memory" if for_memory else "its process was killed or crashed"
        )
        return ExitStatus("died", summary, self.last_output() or str(error))
