"""Placing roles on Ray."""

import contextlib
import time
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from volery.common.replay import Shard
from volery.config.experiment import Experiment
from volery.runtime.base import RoleJob, RuntimeDied, ShardJob
from volery.runtime.placement import Seat, claim_of
from volery.runtime.ray.head import Head
from volery.runtime.ray.links import Links, MemoryStoreActor
from volery.runtime.ray.process import RayProcess, live_nodes
from volery.runtime.ray.seating import Seating
from volery.runtime.ray.worker import ShardWorker, Worker

_ARRANGE_EVERY_SECONDS = 0.25


class RayRuntime:
    """On a private Ray nothing is reserved, and the learner sees every GPU, so cuda:N is the one that a user means."""

    def __init__(self, experiment: Experiment, run_id: str, is_private: bool) -> None:
        self._experiment = experiment
        self._is_private = is_private
        self._head = Head(is_private)
        self._worker, self._shard_worker = ray.remote(Worker), ray.remote(ShardWorker)
        self._seating = Seating(experiment, self._start)
        self._arranged_at = 0.0
        store = experiment.config.redis or self._head.ask(self._start_store)
        self._for_workers = Links(run_id, store)
        self._links = Links(run_id, store)
        self.store = self._links.open_store(is_owner=True)

    def launch(self, job: RoleJob | ShardJob) -> RayProcess:
        claim = {} if self._is_private else claim_of(job.role, self._experiment, live_nodes())
        process = RayProcess(job, Seat(job.role, claim), self._head)
        if self._is_private:
            self._start(process)
        else:
            self._seating.add(process)
        return process

    def connect(self, index: int, incarnation: int) -> Shard:
        return self._links.connect(index, incarnation)

    def advance(self, seconds: float) -> None:
        self._head.check()
        if not self._is_private and time.monotonic() - self._arranged_at >= _ARRANGE_EVERY_SECONDS:
            self._arranged_at = time.monotonic()
            self._seating.arrange()
        time.sleep(seconds)

    def close(self) -> None:
        if self._experiment.config.redis:  # which is there, even if Ray is not
            self.store.close()
            return
        with contextlib.suppress(RuntimeDied):
            self._head.ask(self.store.close)

    def _start_store(self) -> Any:
        """Beside the supervisor, so that losing any other node does not take it away."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        return ray.remote(MemoryStoreActor).options(num_cpus=0, max_restarts=-1, scheduling_strategy=here).remote()

    def _start(self, process: RayProcess) -> None:
        job, seat, custom = process.job, process.seat, dict(process.seat.claim)
        options: dict[str, Any] = {"num_cpus": custom.pop("CPU", 0), "num_gpus": custom.pop("GPU", 0)}
        options |= {"memory": custom.pop("memory", None), "resources": custom}
        if seat.node:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(
                seat.node, soft=True, _spill_on_unavailable=True
            )
        elif job.role == "shard":
            options["scheduling_strategy"] = "SPREAD"
        if job.role == "shard":
            options["name"] = self._links.actor_name(job.incarnation)

        environment = {}
        if self._is_private:  # Ray itself was started with another; see the launcher
            environment["HOME"] = str(Path.home())
        elif job.role == "learner" and not options["num_gpus"]:  # Ray hides no GPU from an actor that claims none
            environment["CUDA_VISIBLE_DEVICES"] = ""
        worker = self._shard_worker if job.role == "shard" else self._worker
        actor = self._head.ask(worker.options(**options).remote)
        self._head.ask(lambda: process.start(actor, self._for_workers, environment))
        if job.role == "shard":
            self._links.remember(job.index, job.incarnation, actor)
