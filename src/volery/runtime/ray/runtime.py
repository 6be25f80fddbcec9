"""The runtime that gives each role a Ray actor."""

import contextlib
import time
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from volery.common.replay import Shard
from volery.config.experiment import Experiment
from volery.runtime.base import RoleJob, RuntimeDied, ShardJob
from volery.runtime.ray.connections import Connections, MemoryStoreActor
from volery.runtime.ray.head import HeadMonitor
from volery.runtime.ray.prebuilt import take_worker
from volery.runtime.ray.process import RayProcess, live_nodes
from volery.runtime.ray.scheduler import Scheduler
from volery.runtime.ray.worker import RayShardWorker, RayWorker
from volery.runtime.resources import Placement, resource_request

_SCHEDULE_EVERY_SECONDS = 0.25


class RayRuntime:
    """A `Runtime` on Ray. A private Ray reserves nothing and hides no GPU, so cuda:N is the one that a user means."""

    def __init__(self, experiment: Experiment, run_id: str, is_private: bool) -> None:
        self._experiment = experiment
        self._is_private = is_private
        self._head = HeadMonitor(is_private)
        self._worker, self._shard_worker = ray.remote(RayWorker), ray.remote(RayShardWorker)
        self._scheduler = Scheduler(experiment, self._start)
        self._scheduled_at, self._own_node = 0.0, ray.get_runtime_context().get_node_id()
        store = experiment.config.redis or self._head.call(self._start_store)
        self._for_workers = Connections(run_id, store)
        self._connections = Connections(run_id, store)
        self.store = self._connections.open_store(is_owner=True)

    def launch(self, job: RoleJob | ShardJob) -> RayProcess:
        starts_here = self._is_private or job.role == "gateway"  # --listen names an address of the supervisor's machine
        request = {} if starts_here else resource_request(job.role, self._experiment, live_nodes())
        process = RayProcess(job, Placement(job.role, request), self._head)
        if starts_here:
            self._start(process)
        else:
            self._scheduler.add(process)
        return process

    def connect(self, index: int, incarnation: int) -> Shard:
        return self._connections.connect(index, incarnation)

    def advance(self, seconds: float) -> None:
        self._head.check()
        if not self._is_private and time.monotonic() - self._scheduled_at >= _SCHEDULE_EVERY_SECONDS:
            self._scheduled_at = time.monotonic()
            self._scheduler.schedule()
        time.sleep(seconds)

    def close(self) -> None:
        if self._experiment.config.redis:  # which is there, even if Ray is not
            self.store.close()
            return
        with contextlib.suppress(RuntimeDied):
            self._head.call(self.store.close)

    def _start_store(self) -> Any:
        """Beside the supervisor, so that losing any other node does not take it away.

        The affinity must be hard: Ray ignores a soft one for an actor that requests no resources.
        """
        here = NodeAffinitySchedulingStrategy(self._own_node, soft=False)
        return ray.remote(MemoryStoreActor).options(num_cpus=0, max_restarts=-1, scheduling_strategy=here).remote()

    def _start(self, process: RayProcess) -> None:
        job, placement, custom = process.job, process.placement, dict(process.placement.request)
        options: dict[str, Any] = {"num_cpus": custom.pop("CPU", 0), "num_gpus": custom.pop("GPU", 0)}
        options |= {"memory": custom.pop("memory", None), "resources": custom}
        if job.role == "gateway":
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(self._own_node, soft=False)
        elif placement.node:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(placement.node, soft=True)
        elif job.role == "shard":
            options["scheduling_strategy"] = "SPREAD"
        if job.role == "shard":
            options["name"] = self._connections.actor_name(job.incarnation)

        environment = {}
        if self._is_private:  # Ray itself was started with another; see private.py
            environment["HOME"] = str(Path.home())
        elif job.role == "learner" and not options["num_gpus"]:  # Ray hides no GPU from an actor that requests none
            environment["CUDA_VISIBLE_DEVICES"] = ""
        worker = self._shard_worker if job.role == "shard" else self._worker
        actor = (job.role == "learner" and take_worker()) or self._head.call(worker.options(**options).remote)
        self._head.call(lambda: process.start(actor, self._for_workers, environment))
        if job.role == "shard":
            self._connections.remember(job.index, job.incarnation, actor)
