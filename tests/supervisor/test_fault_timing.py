"""Faults at chosen moments, which kills of real processes would seldom hit. Inline, so that each can be repeated."""

import itertools
import random
from concurrent.futures import Future

import pytest
import safetensors.numpy
from audit import all_samples, assert_each_step_once, assert_exact, stored_shards
from inline import train_counting
from processes import SOAK

import volery
from volery.actors.evaluator import Evaluator
from volery.learner.learner import Learner
from volery.runs.folder import RunFolder
from volery.runs.manifest import Manifest
from volery.runs.policies import read_policy
from volery.runtime.base import ExitStatus
from volery.runtime.inline import InlineRuntime
from volery.supervisor import shards, workers
from volery.supervisor.supervisor import Supervisor


@pytest.fixture(autouse=True)
def no_back_off(monkeypatch):
    monkeypatch.setattr(workers, "_FIRST_BACKOFF_SECONDS", 0)


def kill(runtime, name):
    for process in runtime._processes.values():
        if process.name == name:
            (process.server or process).exit_status = ExitStatus("died", "killed")


def assert_whole(folder, status, steps, updates, n_step=1):
    assert (status.state, status.env_steps, status.updates) == ("finished", steps, updates)
    last = Manifest.read(RunFolder.at(folder)).checkpoints[-1]
    saved = safetensors.numpy.load_file(folder / "checkpoints" / last.name / "learner.safetensors")
    assert last.updates == saved["updates"] == saved["critic_optimizer.steps"] == updates
    assert read_policy(folder / "policy" / "latest.safetensors")[0].updates == updates
    samples = all_samples(stored_shards(folder, folder.parent))
    assert sum(assert_each_step_once(samples).values()) == steps
    assert_exact(samples, n_step)


def test_the_learner_and_a_shard_die_in_the_middle_of_the_last_checkpoint(tmp_path, monkeypatch):
    call, killed = InlineRuntime._call, []

    def fatal_save(runtime, incarnation, method, *arguments):
        if method == "save" and not killed:
            killed.extend(kill(runtime, name) for name in ("learner-0", "shard-0"))
        return call(runtime, incarnation, method, *arguments)

    monkeypatch.setattr(InlineRuntime, "_call", fatal_save)
    status = train_counting(tmp_path / "run", 400, eval={"episodes": 1})
    assert sum(role.restarts for role in status.roles) == 2
    assert_whole(tmp_path / "run", status, 400, 380)
    assert read_policy(tmp_path / "run" / "policy" / "best.safetensors")[0].updates == 380


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12 if SOAK else 4))
def test_random_kills_lost_replies_and_emptied_stores(seed, tmp_path, monkeypatch):
    rng, advance, call = random.Random(seed), InlineRuntime.advance, InlineRuntime._call
    names, turns = (
        ["actor-0", "actor-1", "actor-2", "shard-0", "shard-1", "learner-0", "evaluator-0"],
        itertools.count(),
    )

    def stormy_advance(runtime, seconds):
        if next(turns) % 4 == 0:
            for name in rng.sample(names, rng.randint(1, 2)):
                kill(runtime, name)
        if rng.random() < 0.05:
            runtime.store.close()
        advance(runtime, seconds)

    def lossy_call(runtime, incarnation, *arguments):
        reply = call(runtime, incarnation, *arguments)
        if rng.random() < 0.1:
            (reply := Future()).set_exception(ConnectionError("the reply was lost"))
        return reply

    monkeypatch.setattr(InlineRuntime, "advance", stormy_advance)
    monkeypatch.setattr(InlineRuntime, "_call", lossy_call)
    monkeypatch.setattr(shards, "_ASK_EVERY_SECONDS", 0)
    settings = {
        "actors": {"count": 3, "envs": 2, "max_lag": 8},
        "replay": {"shards": 2, "capacity": 1000},
        "algo": {"n_step": 3, "prioritized": seed % 2 == 0, "updates_per_step": 0.25},
        "checkpoint": {"every_seconds": 0.02},
        "recovery": {"max_repeats": 1000},
        "eval": {"every": 100, "episodes": 2},
    }
    status = train_counting(tmp_path / "run", 500, **settings)
    assert sum(role.restarts for role in status.roles) > 3
    assert_whole(tmp_path / "run", status, 500, 120, n_step=3)


def test_free_running_actors_go_on_while_the_learner_is_away(tmp_path, monkeypatch):
    step, launch, tick, seen = Learner.step, workers.WorkerPool._schedule_restart, Supervisor.tick, []

    def fail_once(learner):
        seen.append(learner._env_steps)
        return 1 / 0 if sum(map(bool, seen)) == 1 and seen[-1] else step(learner)

    def restart_late(self, worker, ending):
        launch(self, worker, ending)
        worker.start_at += 60

    def restart_once_they_have(supervisor):
        if supervisor.quotas.env_steps > max(seen, default=0) + 300:
            supervisor._learner.start_at = 0
        return tick(supervisor)

    monkeypatch.setattr(Learner, "step", fail_once)
    monkeypatch.setattr(Supervisor, "tick", restart_once_they_have)
    monkeypatch.setattr(workers.WorkerPool, "_schedule_restart", restart_late)
    train_counting(tmp_path, 1500, actors={"free_running": True}, env_kwargs={"delay": 0.0005})
    at_its_death, on_its_return, *_ = filter(None, seen)
    assert on_its_return > at_its_death + 200


def test_a_failing_evaluator_ends_the_run_only_once_training_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(Evaluator, "step", lambda _: 1 / 0)
    with pytest.raises(volery.RunFailed, match="the evaluator failed"):
        train_counting(tmp_path, 600, eval={"every": 100}, actors={"max_lag": 8})
    assert read_policy(tmp_path / "policy" / "latest.safetensors")[0].updates == 580
