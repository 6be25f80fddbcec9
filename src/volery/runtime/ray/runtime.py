"""Placing roles on Ray, and finding out how they ended."""

import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import psutil
import ray

from volery.common.errors import RunFailed
from volery.common.replay import Shard
from volery.runtime.base import Ending, Location, RoleJob, ShardJob
from volery.runtime.ray.links import Links
from volery.runtime.ray.worker import HEARTBEAT_SECONDS, Worker
from volery.store.memory import MemoryStore

_LAST_OUTPUT_BYTES = 4_000
_CPUS_PER_ROLE = 0.0001  # the least that Ray counts


class RayProcess:
    def __init__(self, actor: Any, job: RoleJob | ShardJob, links: Links, home: str | None) -> None:
        self.location: Location | None = None
        self._actor = actor
        self._log = job.folder.log(job.name)
        self._log_start = self._log.stat().st_size if self._log.exists() else 0
        self._node: str | None = None
        self._located: Future[tuple[Location, str]] = actor.locate.remote().future()
        self._reply: Future[Ending | None] = actor.start.remote(job, links, home).future()
        self._asked_at = time.monotonic()

    def poll(self) -> Ending | None:
        if self.location is None and self._located.done() and not self._located.exception():
            self.location, self._node = self._located.result()
        if not self._reply.done():
            return None
        error = self._reply.exception()
        # "Unavailable" means that Ray does not know yet. Asking again tells a dead process from a lost node.
        if error and not isinstance(error, ray.exceptions.ActorUnavailableError):
            return self._death(error)
        ending = None if error else self._reply.result()
        if ending is None and time.monotonic() - self._asked_at >= HEARTBEAT_SECONDS:
            self._reply, self._asked_at = self._actor.check.remote().future(), time.monotonic()
        return ending

    def kill(self) -> None:
        ray.kill(self._actor)

    def _death(self, error: BaseException) -> Ending:
        if any(node["NodeID"] == self._node and not node["Alive"] for node in ray.nodes()):
            return Ending("node_lost", "its node was lost")
        if isinstance(error, ray.exceptions.RayTaskError):  # such as a job that cannot be imported there
            return Ending("error", f"{type(error.cause).__name__}: {error.cause}", str(error))
        for_memory = isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error)
        summary = (
            "Ray killed it, as its machine was low on memory" if for_memory else "its process was killed or crashed"
        )
        return Ending("died", summary, self.last_output())

    def last_output(self) -> str:
        if not self._log.exists():
            return ""
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - _LAST_OUTPUT_BYTES))
            return f"The end of {self._log}:\n{file.read().decode(errors='replace')}"


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class RayRuntime:
    """Roles claim a sliver of a CPU. Any number then starts on any machine, and none on a head that offers none."""

    def __init__(self, run_id: str, redis_url: str | None, is_private: bool) -> None:
        self._is_private = is_private
        own = psutil.Process().children() if is_private else []
        self._head = [process for process in own if _is_alive(process) and process.name() in ("gcs_server", "raylet")]
        self._worker = ray.remote(Worker)
        store = redis_url or ray.remote(MemoryStore).options(num_cpus=0, max_restarts=-1).remote()
        self._for_workers = Links(run_id, store)
        self._links = Links(run_id, store)
        self.store = self._links.open_store()

    def launch(self, job: RoleJob | ShardJob) -> RayProcess:
        name = self._links.actor_name(job.incarnation)
        actor = self._worker.options(name=name, num_cpus=_CPUS_PER_ROLE, num_gpus=self._gpus(job)).remote()
        return RayProcess(actor, job, self._for_workers, str(Path.home()) if self._is_private else None)

    def connect(self, index: int, incarnation: int) -> Shard:
        return self._links.connect(index, incarnation)

    def advance(self, seconds: float) -> None:
        if self._head and not all(map(_is_alive, self._head)):  # no other node will come
            raise RunFailed("a process of Ray itself has died. The run can be resumed.")
        time.sleep(seconds)

    def _gpus(self, job: RoleJob | ShardJob) -> int:
        """On a private Ray the learner sees every GPU, so that cuda:N means what it means to the user."""
        if self._is_private or not isinstance(job, RoleJob) or job.role != "learner":
            return 0
        device = job.experiment.config.learner.device
        return int(device.startswith("cuda") or (device == "auto" and ray.cluster_resources().get("GPU", 0) >= 1))
