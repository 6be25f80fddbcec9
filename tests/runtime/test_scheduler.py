"""Roles on real Ray nodes that other jobs use too. They are bare actors, as only their places matter."""

import contextlib
import time
from types import SimpleNamespace

import pytest
from processes import wait_until

from volery.config.resolve import resolve
from volery.runs.folder import RunFolder
from volery.runtime.ray.launcher import ray_session
from volery.runtime.ray.private import private_environment
from volery.runtime.resources import Placement


class Tenant:
    def __init__(self, folder):
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from volery.runtime.ray.scheduler import Scheduler

        @ray.remote
        class Idle:
            def locate(self):
                return "here", ray.get_runtime_context().get_node_id()

            def start(self, *_):
                time.sleep(600)

        half = ray.cluster_resources()["memory"] // 2 - 1
        self.requests = {"learner": {"memory": half}, "actor": {"memory": half}}
        self.folder, self.processes = RunFolder(folder), {}
        run = resolve({"algorithm": "sac", "env": "Pendulum-v1", "eval.every": 0})

        def start(process):
            """With a name, as a shard has, which a withdrawn actor must give up."""
            request, node = dict(process.placement.request), process.placement.node
            place = NodeAffinitySchedulingStrategy(node, soft=True) if node else None
            options = {"num_cpus": request.pop("CPU", 0), "name": f"{id(self)}-{process.job.name}", **request}
            process.start(Idle.options(scheduling_strategy=place, **options).remote(), None, {})

        self.scheduler = Scheduler(run, start)

    def hold(self, *roles):
        """As a supervisor does: replace what has ended. True once all are placed."""
        from volery.runtime.ray.head import HeadMonitor
        from volery.runtime.ray.process import RayProcess

        for role in roles:
            if role not in self.processes or self.processes[role].poll():
                job = SimpleNamespace(folder=self.folder, name=role)
                self.processes[role] = RayProcess(
                    job, Placement(role, self.requests[role]), HeadMonitor(is_private=False)
                )
                self.scheduler.add(self.processes[role])
        self.scheduler.schedule()
        return all(process.location and not process.exit_status for process in self.processes.values())


@pytest.mark.slow
@pytest.mark.usefixtures("forked_python")
def test_of_two_runs_that_each_hold_half_of_what_both_need_one_gets_all(tmp_path, monkeypatch):
    with ray_session(None):
        monkeypatch.setattr("volery.runtime.ray.scheduler._FIRST_TIMEOUT_SECONDS", 2)
        runs = [Tenant(tmp_path), Tenant(tmp_path)]
        wait_until(lambda: all([run.hold("learner") for run in runs]), "both learners are placed")  # noqa: C419
        wait_until(lambda: any([run.hold("learner", "actor") for run in runs]), "one run is whole", 90)  # noqa: C419


@pytest.mark.slow
@pytest.mark.usefixtures("forked_python")
def test_on_a_later_release_a_role_leaves_the_node_that_another_job_has_filled(tmp_path, monkeypatch):
    with private_environment(), contextlib.ExitStack() as stack:
        import ray
        from ray.cluster_utils import Cluster
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        stack.callback(cluster.shutdown)
        larger = cluster.add_node(num_cpus=4)  # which Volery prefers
        monkeypatch.setattr("volery.runtime.ray.releases.NEWEST_AUDITED", "2.53")
        monkeypatch.setattr("volery.runtime.ray.scheduler._NODE_TIMEOUT_SECONDS", 0.5)
        stack.enter_context(ray_session(cluster.address))
        assert not stack.enter_context(ray_session(None)), "a run uses the Ray that its caller has"

        there = NodeAffinitySchedulingStrategy(larger.node_id, soft=False)
        other_job = ray.remote(num_cpus=4, scheduling_strategy=there)(lambda: time.sleep(600)).remote()
        wait_until(lambda: ray.available_resources().get("CPU") == 1, "the other job runs")
        run = Tenant(tmp_path)
        run.requests["shard"] = {"CPU": 1}
        run.hold("shard")
        placement = run.processes["shard"].placement
        assert placement.node == larger.node_id
        wait_until(lambda: run.hold("shard"), "it is placed", 60)
        assert placement.node == cluster.head_node.node_id
        ray.cancel(other_job, force=True)


@pytest.mark.slow
@pytest.mark.usefixtures("forked_python")
def test_the_embedded_store_is_always_on_the_supervisor_s_node():
    with private_environment(), contextlib.ExitStack() as stack:
        import ray
        from ray.cluster_utils import Cluster

        from volery.runtime.ray.runtime import RayRuntime

        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        stack.callback(cluster.shutdown)
        cluster.add_node(num_cpus=1)
        stack.enter_context(ray_session(cluster.address))
        experiment = resolve({"algorithm": "sac", "env": "Pendulum-v1"})
        runtimes = [stack.enter_context(contextlib.closing(RayRuntime(experiment, str(n), False))) for n in range(6)]

        def node(_=None):
            return ray.get_runtime_context().get_node_id()

        assert set(ray.get([each.store._actor.__ray_call__.remote(node) for each in runtimes])) == {node()}
