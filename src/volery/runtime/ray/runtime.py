"""Placing roles on Ray."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from volery.common.replay import Shard
from volery.config.experiment import Experiment
from volery.runtime.base import RoleJob, RuntimeDied, ShardJob
from volery.runtime.placement import Nodes, Seat, actors_in_the_way, choose_node, claim_of
from volery.runtime.ray.head import Head
from volery.runtime.ray.links import Links
from volery.runtime.ray.process import RayProcess, live_nodes
from volery.runtime.ray.worker import Worker
from volery.store.memory import MemoryStore

_ARRANGE_EVERY_SECONDS = 0.5


class RayRuntime:
    """On a private Ray nothing is reserved, and the learner sees every GPU, so cuda:N means what it does to the user.

    On a cluster, actors take the room that the other roles leave: a run can do without some actors, but not those.
    """

    def __init__(self, experiment: Experiment, run_id: str, is_private: bool) -> None:
        self._experiment = experiment
        self._is_private = is_private
        self._head = Head(is_private)
        self._worker = ray.remote(Worker)
        self._processes: list[RayProcess] = []
        self._arranged_at = 0.0
        store = experiment.config.redis or self._head.ask(self._start_store)
        self._for_workers = Links(run_id, store)
        self._links = Links(run_id, store)
        self.store = self._links.open_store()

    def launch(self, job: RoleJob | ShardJob) -> RayProcess:
        nodes = {} if self._is_private else live_nodes()
        claim = {} if self._is_private else claim_of(job.role, self._experiment, nodes)
        process = RayProcess(job, Seat(job.role, claim), self._head)
        self._processes = [other for other in self._processes if other.ending is None]
        if job.role != "actor" and not self._is_private:
            # Actors that wait for room would be given it first.
            self._clear_actors([p.seat for p in self._processes if p.job.role == "actor" and p.seat.node is None])
        if job.role != "actor" or self._is_private:
            self._start(process, nodes)
        self._processes.append(process)
        return process

    def connect(self, index: int, incarnation: int) -> Shard:
        return self._links.connect(index, incarnation)

    def advance(self, seconds: float) -> None:
        self._head.check()
        if not self._is_private and time.monotonic() - self._arranged_at >= _ARRANGE_EVERY_SECONDS:
            self._arranged_at = time.monotonic()
            self._arrange()
        time.sleep(seconds)

    def close(self) -> None:
        with contextlib.suppress(RuntimeDied):
            self._head.ask(self.store.close)

    def _start_store(self) -> Any:
        """Beside the supervisor, so that losing any other node does not take it away."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        return ray.remote(MemoryStore).options(num_cpus=0, max_restarts=-1, scheduling_strategy=here).remote()

    def _arrange(self) -> None:
        present = [process for process in self._processes if process.ending is None]
        unplaced = [process for process in present if process.location is None]
        nodes = live_nodes() if unplaced else {}
        if homeless := next((p for p in unplaced if p.job.role != "actor" and p.seat.node is None), None):
            self._clear_actors(actors_in_the_way(homeless.seat, [process.seat for process in present], nodes))
        if not any(process.job.role in ("learner", "shard") for process in unplaced):
            for process in unplaced:
                if process.actor is None:
                    self._start(process, nodes)

    def _clear_actors(self, seats: Sequence[Seat]) -> None:
        for process in self._processes:
            if process.seat in seats and process.location:
                process.kill()
            elif process.seat in seats:
                process.withdraw()

    def _start(self, process: RayProcess, nodes: Nodes) -> None:
        job, seat, custom = process.job, process.seat, dict(process.seat.claim)
        options: dict[str, Any] = {"num_cpus": custom.pop("CPU", 0), "num_gpus": custom.pop("GPU", 0)}
        options |= {"memory": custom.pop("memory", None), "resources": custom}
        if self._experiment.config.autoscaling:  # an autoscaler does not count what asks for a certain node
            options["scheduling_strategy"] = "SPREAD" if job.role == "shard" else "DEFAULT"
        elif node := choose_node(seat, [other.seat for other in self._processes], nodes):
            seat.node = node
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)
        if job.role == "shard":
            options["name"] = self._links.actor_name(job.incarnation)

        environment = {}
        if self._is_private:  # Ray itself was started with another; see the launcher
            environment["HOME"] = str(Path.home())
        elif job.role == "learner" and not options["num_gpus"]:  # Ray hides no GPU from an actor that claims none
            environment["CUDA_VISIBLE_DEVICES"] = ""
        actor = self._head.ask(self._worker.options(**options).remote)
        self._head.ask(lambda: process.start(actor, self._for_workers, environment))
        if job.role == "shard":
            self._links.remember(job.index, job.incarnation, actor)
