"""Two runs' roles on one real Ray node. They are bare actors, as only their places matter."""

import time
from types import SimpleNamespace

import pytest
from processes import wait_until

from volery.config.resolve import resolve
from volery.runs.folder import RunFolder
from volery.runtime.ray.launcher import ray_session
from volery.runtime.resources import Placement


class Tenant:
    def __init__(self, folder):
        import ray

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
        self.scheduler = Scheduler(
            run, lambda process: process.start(Idle.options(num_cpus=0, **process.placement.request).remote(), None, {})
        )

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
