"""Promise 3: kill any process, and every acknowledged step is still held exactly once."""

import contextlib
import itertools
import os
import re
import shutil
import signal

import psutil
import pytest
from audit import all_samples, assert_each_step_once, assert_exact, step_ids, stored_shards
from power_cut import Disk
from processes import SOAK, SUPPORT, TINY, counting, is_gone, volery, wait_until

import volery as api
from volery.runtime.ray.private import private_environment

pytestmark = pytest.mark.slow

WARMUP, N_STEP = 100, 3
MAX_LAG = 64 if SOAK else 24
PAST_THE_LAG = 3 * MAX_LAG if SOAK else 3 * MAX_LAG // 2
"""So many updates are made only if new weights, grants and steps all get through."""


def begin(start, folder, *more, env=None, **env_kwargs):
    """The environment is slow, or the roles that live would take the CPU from one that is being replaced."""
    layout = ("--replay.shards", 2, "--actors.envs", 2, "--actors.max-lag", MAX_LAG, "--checkpoint.every-seconds", 1)
    algo = ("--algo.warmup-steps", WARMUP, "--algo.n-step", N_STEP, "--algo.updates-per-step", 0.5, *TINY)
    task = ("train", "td3", *counting(delay=0.015, **env_kwargs), "--steps", 10**6, "--run-dir", folder)
    return start(folder, *task, "--eval.every", 500, "--eval.episodes", 2, *layout, *algo, *more, env=env)


def stop(run):
    stopped = volery("stop", run.folder)
    assert (stopped.returncode, f"volery resume {run.folder}" in stopped.stdout) == (0, True), stopped.stderr
    status = run.finish()
    assert status.state == "stopped"
    return status


def kill_the_embedded_store(run):
    run.process_with("MemoryStore").kill()


def finish_and_audit(folder, steps, scratch, **changes):
    """A short inline resume takes the run to an end, where every count must be exact."""
    status = api.resume(folder, steps=steps, runtime="inline", eval={"every": 0}, **changes)
    assert (status.state, status.env_steps, status.updates) == ("finished", steps, (steps - WARMUP) // 2)
    samples = all_samples(stored_shards(folder, scratch))
    assert sum(assert_each_step_once(samples).values()) == steps
    assert_exact(samples, N_STEP)
    return samples


@pytest.mark.parametrize("prioritized", [False, True] if SOAK else [True])
def test_killing_each_role_and_the_store(prioritized, start, tmp_path, request):
    redis = request.getfixturevalue("redis_server") if prioritized else None
    store = ("--redis", redis.url) if redis else ()
    (children := tmp_path / "children").mkdir()
    run = begin(start, tmp_path / "run", "--algo.prioritized", prioritized, *store, child=children)
    run.wait_for_progress()
    helper = psutil.Process(int((children / str(run.role("actor").pid)).read_text()))
    counters = []
    for role in "actor", "shard", "learner", "evaluator":
        run.wait_for_replacement(run.signal_role(signal.SIGKILL, role), role)
        run.wait_for_progress()
        counters.append({key: value for key, value in run.scrape().items() if key[0].endswith("_total")})
        assert counters[-1]["volery_restarts_total", "died", role] == run.role(role).restarts == 1
        assert "killed or crashed" in run.role(role).last_fault
    assert all(later[key] >= value for earlier, later in itertools.pairwise(counters) for key, value in earlier.items())
    assert is_gone(helper), "a replaced actor's children are ended"

    if redis:
        redis.kill()
        run.wait_for(lambda status: status.roles[0].waiting_on == "the store", "the store is missed")
        redis.start()
    else:
        kill_the_embedded_store(run)
    run.wait_for_progress(PAST_THE_LAG)
    status = stop(run)
    assert sum(role.restarts for role in status.roles) == 4
    assert status.replay_steps == status.env_steps
    assert "(raylet)" not in run.output
    assert not any(b"sesame" in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    shutil.rmtree(children)  # or the inline resume would leave children of this process behind
    finish_and_audit(run.folder, status.env_steps + 50, tmp_path)


def test_stopped_roles_are_replaced_and_do_no_harm_when_they_wake(start, tmp_path):
    run = begin(start, tmp_path / "run", "--recovery.hang-seconds", 4, "--eval.every", 0)
    roles = [("actor", 0), ("actor", 1), ("shard", 0), ("learner", 0)]
    for together in [[role] for role in roles] if SOAK else [roles]:
        run.wait_for_progress()
        sleepers = {role: run.signal_role(signal.SIGSTOP, *role) for role in together}
        for role, sleeper in sleepers.items():
            run.wait_for_replacement(sleeper, *role)
            assert run.role(*role).last_fault.startswith("hung: it was silent for 4 s")
            if role != ("actor", 0):  # which never wakes
                with contextlib.suppress(psutil.NoSuchProcess):
                    sleeper.resume()
        wait_until(lambda sleepers=sleepers: all(map(is_gone, sleepers.values())), "the old processes are gone")
    run.wait_for_progress()
    finish_and_audit(run.folder, stop(run).env_steps + 50, tmp_path)


def test_an_environment_that_raises_hangs_and_segfaults(start, tmp_path):
    faults = {"fault": ["raise", "hang", "segfault"], "at": 60, "once": tmp_path / "fault"}
    run = begin(start, tmp_path / "run", "--recovery.hang-seconds", 10, "--eval.every", 0, **faults)
    run.wait_for(lambda status: sum(role.restarts for role in status.roles) == 3, "all three have happened")
    run.wait_for_progress()
    restarts = {key[1]: value for key, value in run.scrape().items() if key[0::2] == ("volery_restarts_total", "actor")}
    assert restarts == {"error": 1, "hung": 1, "died": 1, "non_finite": 0, "node_lost": 0, "displaced": 0}
    status = stop(run)
    log = (run.folder / "logs" / "supervisor.log").read_text()
    assert 'raise ZeroDivisionError("the simulator broke")' in log
    assert "Segmentation fault" in log
    assert re.search(r'Timeout .*toy_envs.py", line \d+ in _fail', log, re.DOTALL), "where it hung"
    finish_and_audit(run.folder, status.env_steps + 50, tmp_path)


def test_every_way_of_ending_the_supervisor_resumes_with_any_layout(start, tmp_path):
    folder, held = tmp_path / "run", set()
    run = begin(start, folder)
    # A run on Ray also gets SIGTERM in test_private.py.
    endings = [(signal.SIGTERM, (3, 1))] * SOAK + [(signal.SIGKILL, (1, 3)), (signal.SIGINT, None)]
    for number, layout in endings:
        live = run.wait_for_progress(PAST_THE_LAG)
        run.processes()
        # A terminal sends Ctrl-C to the whole process group.
        (os.killpg if number == signal.SIGINT else os.kill)(run.process.pid, number)
        status = run.finish(exit_status=-number if number == signal.SIGKILL else 0)
        assert status.state == ("failed" if number == signal.SIGKILL else "stopped")
        assert (f"volery resume {folder.name}" in run.output) == (number != signal.SIGKILL)
        now_held = set(step_ids(all_samples(stored_shards(folder, tmp_path))))
        assert held < now_held
        assert len(now_held) >= status.env_steps >= live.env_steps
        held = now_held
        if layout:
            run = start(folder, "resume", folder, "--actors.count", layout[0], "--replay.shards", layout[1])
            run.wait_for(lambda now, layout=layout: len(now.roles) == 3 + sum(layout), "the new layout is up")
    assert held < set(step_ids(finish_and_audit(folder, len(held) + 50, tmp_path, replay={"shards": 1})))


def test_lost_acknowledgements_and_a_power_cut_after_the_ring_has_wrapped(start, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT))
    capacity = 400 if SOAK else 160
    disk, settings = Disk(tmp_path / "disk"), ("--env", "lossy:Counting-v0", "--replay.capacity", capacity)
    run = begin(start, tmp_path / "run", *settings, "--eval.every", 0, env=disk.environment())
    run.wait_for(lambda now: now.env_steps > 3 * capacity, "the ring has wrapped twice")
    run.wait_for_replacement(run.signal_role(signal.SIGKILL, "shard"), "shard")
    run.wait_for_progress()
    run.signal_role(signal.SIGKILL, "supervisor")
    steps = run.finish(exit_status=-signal.SIGKILL).env_steps
    disk.cut(run.folder)

    config = run.folder / "config.toml"
    config.write_text(config.read_text().replace("lossy:", "toy_envs:"))  # which this process must not import
    before = stored_shards(run.folder, tmp_path)
    stored, samples = sum(shard.ingest.inserted for shard in before), all_samples(before)
    newest = dict(sorted(step_ids(samples)))
    assert steps <= stored == sum(total + 1 for total in newest.values()), "no retry was counted twice"
    status = api.resume(run.folder, steps=stored + 10, runtime="inline")
    assert (status.env_steps, status.updates) == (stored + 10, (stored + 10 - WARMUP) // 2)
    assert status.replay_steps == capacity
    after = all_samples(stored_shards(run.folder, tmp_path))
    assert_each_step_once(after, from_start=False)
    assert_exact(after, N_STEP)
    assert len(set(step_ids(after)) & set(step_ids(samples))) == capacity - 10


def test_a_live_run_refuses_a_second_supervisor_scales_and_outlasts_its_store(start, tmp_path):
    run = begin(start, tmp_path / "run", "--eval.every", 0, "--actors.count", 1)
    run.wait_for_progress()
    second = volery("resume", run.folder)
    assert (second.returncode, f"pid {run.process.pid}" in second.stderr) == (2, True)
    for count in 3, 1, 2:
        assert volery("scale", run.folder, count).returncode == 0
        run.wait_for(lambda now, count=count: sum(role.role == "actor" for role in now.roles) == count, "it is scaled")
        run.wait_for_progress(PAST_THE_LAG)
    kill_the_embedded_store(run)
    run.wait_for_progress(PAST_THE_LAG)
    status = stop(run)
    assert not any(role.restarts for role in status.roles)
    assert status.replay_steps == status.env_steps
    assert "(raylet)" not in run.output
    samples = finish_and_audit(run.folder, status.env_steps, tmp_path)
    assert len(assert_each_step_once(samples)) == 2 * 4


@pytest.mark.usefixtures("forked_python")
def test_nodes_come_and_go_and_actors_take_the_room_that_is_left(start, tmp_path, monkeypatch):
    """The nodes have no toy_envs, so the run must send them its working directory."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("RAY_health_check_period_ms", "500")  # a killed node is missed sooner
    (project := tmp_path / "project").mkdir()
    shutil.copy(SUPPORT / "toy_envs.py", project)
    folder = project / "run"

    def waiting(status):
        return sorted(role.role for role in status.roles if role.waiting_on == "a place on Ray")

    with private_environment(), contextlib.ExitStack() as stack:
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        stack.callback(cluster.shutdown)
        options = ("--address", cluster.address, "--autoscaling", "--recovery.max-repeats", 1, "--eval.every", 0)
        run = begin(start, folder, *options, "--replay.shards", 1, "--replay.capacity", 50_000, env={"PYTHONPATH": ""})
        run.wait_for(lambda now: waiting(now) == ["actor", "actor", "learner", "shard"], "all wait for a node")

        first = cluster.add_node(num_cpus=3)  # the learner takes 1, the shard a quarter, and each actor 1
        status = run.wait_for(lambda now: now.updates > 20, "it learns with the actor that fits")
        assert (status.state, waiting(status)) == ("running", ["actor"])
        cluster.add_node(num_cpus=2)
        run.wait_for_progress()

        cluster.remove_node(first, allow_graceful=False)  # which leaves too little room for an actor
        run.wait_for(
            lambda now: waiting(now) == ["actor", "actor"] and run.role("learner", 0, now).restarts, "they yield"
        )
        cluster.add_node(num_cpus=2)
        status = run.wait_for_progress(PAST_THE_LAG)
        causes = sorted(role.last_fault.partition(":")[0] for role in status.roles[1:])
        assert causes == ["displaced", "node_lost", "node_lost", "node_lost"]
        status = stop(run)
    finish_and_audit(run.folder, status.env_steps + 50, tmp_path)
