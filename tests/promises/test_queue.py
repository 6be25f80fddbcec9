"""The promises for replay as a queue, from which appo learns while its actors go on."""

import itertools
import json
import random
import shutil
import signal
from collections import Counter
from concurrent.futures import Future

import numpy as np
import pytest
import torch
from audit import all_samples, assert_each_step_once, assert_exact, step_ids, stored_shards
from processes import SOAK, counting
from recording_appo import recorded_rollouts

import volery
from volery.learner.trainer import Trainer
from volery.runtime.base import ExitStatus
from volery.runtime.inline import InlineRuntime
from volery.supervisor import shards, workers
from volery.supervisor.supervisor import Supervisor

ALGORITHM, ROLLOUT = "recording_appo:RecordingAPPO", 60
SMALL = {"round_steps": ROLLOUT, "batch_size": 60, "epochs": 1, "width": 8}


@pytest.fixture
def records(tmp_path):
    (folder := tmp_path / "records").mkdir()
    return folder


@pytest.fixture
def train(tmp_path, records, monkeypatch):
    monkeypatch.setattr(workers, "_FIRST_BACKOFF_SECONDS", 0)
    monkeypatch.setattr(shards, "_ASK_EVERY_SECONDS", 0)

    def run(steps, env="toy_envs:Counting", algo=None, **settings):
        settings |= {"algo": SMALL | {"records": str(records)} | (algo or {}), "eval": {"every": 0}}
        return volery.train(ALGORITHM, env, run_dir=tmp_path / "run", steps=steps, runtime="inline", **settings)

    return run


def slow_down(monkeypatch, **turns):
    """Each role that is named takes one step in so many turns. An actor's steps then wait long to be sent."""
    turn, seen = InlineRuntime._turn, Counter()

    def sometimes(runtime, name, runner):
        seen[name] += 1
        if (every := turns.get(name.replace("-", "_"))) is None:
            return turn(runtime, name, runner)
        if seen[name] % every == 0:
            runner.sync()
            runner.step()
        return True

    monkeypatch.setattr(InlineRuntime, "_turn", sometimes)


def audited_lags(status, records, steps):
    """Checks the counts, the data, and that each step was learned from once. Gives the lag of each step."""
    assert (status.state, status.env_steps, status.updates) == ("finished", steps, steps // ROLLOUT)
    stored = all_samples(stored_shards(status.run_dir, records.parent))
    assert sum(assert_each_step_once(stored, from_start=False).values()) == steps
    assert_exact(stored, discount=1.0)
    versions, rollouts = dict(zip(step_ids(stored), stored["version"], strict=True)), recorded_rollouts(records)
    assert sorted(rollouts) == list(range(status.updates))
    lags = []
    for updates, rollout in sorted(rollouts.items()):
        assert len(rollout["reward"]) == ROLLOUT
        assert_exact(rollout, discount=1.0)
        follows = (rollout["next_obs"][:, None, :4] == rollout["obs"][:, :4]).all(axis=2)
        assert rollout["continues"].tolist() == follows.any(axis=1).tolist() == [*follows.diagonal(1), False]
        lags += [updates - versions.pop(step) for step in step_ids(rollout)]  # so none comes twice
    return lags + [status.updates - version for version in versions.values()]  # those would be the next


@pytest.mark.parametrize(
    ("actors", "envs", "shard_count", "max_lag", "mode"),
    [(1, 1, 1, 0, None), (3, 7, 3, 1, None), (2, 4, 2, 3, "NEXT_STEP"), (2, 100, 2, 1, None)],
)
def test_each_step_is_exact_and_learned_from_once(actors, envs, shard_count, max_lag, mode, train, records):
    env = {"env": "toy_envs:counting_vector", "env_kwargs": {"mode": mode}} if mode else {}
    layout = {"actors": {"count": actors, "envs": envs, "max_lag": max_lag}, "replay": {"shards": shard_count}}
    assert max(audited_lags(train(625, **layout, **env), records, 625)) <= max_lag


def test_actors_run_ahead_of_a_slow_learner_up_to_the_bound_which_is_shown(train, records, monkeypatch):
    slow_down(monkeypatch, learner_0=20)
    status = train(600, actors={"envs": 2, "max_lag": 3})
    assert max(lags := audited_lags(status, records, 600)) == 3
    last = json.loads((status.run_dir / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["policy_lag_updates"] == max(lags[-ROLLOUT:]) > 0


def test_a_slow_actor_holds_the_others_back_only_at_the_bound(train, records, monkeypatch):
    slow_down(monkeypatch, actor_0=1)
    status = train(1200, actors={"count": 2, "envs": 1, "max_lag": 3})
    assert max(audited_lags(status, records, 1200)) == 3
    taken = Counter(stream for rollout in recorded_rollouts(records).values() for stream, _ in step_ids(rollout))
    assert max(taken.values()) > 3 * min(taken.values())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40 if SOAK else 4))
def test_kills_and_late_or_lost_calls_break_neither_the_queue_nor_the_bound(seed, train, records, monkeypatch):
    rng, advance, call, turns = random.Random(seed), InlineRuntime.advance, InlineRuntime._call, itertools.count(1)
    names, late, max_lag = ["actor-0", "actor-1", "actor-2", "shard-0", "shard-1", "learner-0"], [], 1 + seed % 3

    def stormy_advance(runtime, seconds):
        victims = rng.sample(names, rng.randint(1, 2)) if next(turns) % 25 == 0 else []
        for process in runtime._processes.values():
            if process.name in victims:
                (process.server or process).exit_status = ExitStatus("died", "killed")
        if rng.random() < 0.02:
            runtime.store.close()
        for reply, arguments in [late.pop(at) for at in reversed(range(len(late))) if rng.random() < 0.15]:
            if (answer := call(runtime, *arguments)).exception() or rng.random() < 0.2:
                reply.set_exception(ConnectionError("the reply was lost"))
            else:
                reply.set_result(answer.result())
        advance(runtime, seconds)

    def late_call(runtime, incarnation, method, *arguments):
        if method == "health" or rng.random() < 0.8:
            return call(runtime, incarnation, method, *arguments)
        late.append((reply := Future(), (incarnation, method, *arguments)))
        return reply

    monkeypatch.setattr(InlineRuntime, "advance", stormy_advance)
    monkeypatch.setattr(InlineRuntime, "_call", late_call)
    slow_down(monkeypatch, actor_0=2, learner_0=1 + seed % 2 * 2)
    settings = {"checkpoint": {"every_seconds": 0.1}, "recovery": {"max_repeats": 1000}}
    layout = {"actors": {"count": 3, "envs": 3, "max_lag": max_lag}, "replay": {"shards": 2, "capacity": 2000}}
    status = train(910, **settings, **layout)
    assert sum(role.restarts for role in status.roles) > 1
    assert max(audited_lags(status, records, 910)) <= max_lag


def test_a_restarted_learner_s_old_weights_do_not_use_the_quotas_of_its_predecessor(train, records, monkeypatch):
    slow_down(monkeypatch, actor_0=1, learner_0=4)
    update, failed = Trainer.update, []

    def fail_once(self, *arguments):
        if self.updates == 8 and not failed:
            failed.append(self)
            raise OSError("a fault")
        return update(self, *arguments)

    monkeypatch.setattr(Trainer, "update", fail_once)
    status = train(900, actors={"count": 1, "envs": 2, "max_lag": 2})
    assert sum(role.restarts for role in status.roles) == 1
    assert max(audited_lags(status, records, 900)) <= 2


def test_a_resume_on_other_shards_goes_on_with_the_steps_that_were_waiting(train, records, monkeypatch):
    tick = Supervisor.tick
    slow_down(monkeypatch, learner_0=10)

    def stop_with_a_backlog(supervisor):
        if (updates := supervisor.counters.updates) >= 2 and supervisor.quotas.env_steps >= (updates + 3) * ROLLOUT:
            supervisor.stop("the test")
        return tick(supervisor)

    with monkeypatch.context() as patch:
        patch.setattr(Supervisor, "tick", stop_with_a_backlog)
        stopped = train(900, actors={"envs": 3, "max_lag": 3})
    assert 2 <= stopped.updates < stopped.env_steps // ROLLOUT
    status = volery.resume(stopped.run_dir, replay={"shards": 3}, actors={"count": 3})
    assert max(audited_lags(status, records, 900)) == 3


def test_stored_probabilities_and_lstm_states_are_those_of_the_weights_that_acted(train, records, monkeypatch):
    slow_down(monkeypatch, learner_0=10, actor_0=3)
    published, trainers, weights = {}, [], Trainer.policy_weights
    monkeypatch.setattr(
        Trainer,
        "policy_weights",
        lambda self: trainers.append(self) or published.setdefault(self.updates, weights(self)),
    )
    algo = {"memory_units": 4, "sequence_steps": 4, "learning_rate": 0.03}
    status = train(480, algo=algo, actors={"envs": 2})
    assert max(audited_lags(status, records, 480)) == 2
    stored, policy = all_samples(stored_shards(status.run_dir, records.parent)), trainers[0].algorithm.policy
    columns, rows = {name: torch.from_numpy(x) for name, x in stored.items()}, np.arange(480)
    row_of, later = dict(zip(step_ids(stored), rows, strict=True)), torch.zeros_like(columns["memory"])
    for version in np.unique(stored["version"]):
        policy.load_state_dict({name: torch.tensor(x) for name, x in published[version].items()})
        taken = {name: column[stored["version"] == version] for name, column in columns.items()}
        with torch.no_grad():
            features, state = policy.step(policy.encoder(obs := {"obs": taken["obs"]}), taken)
            found = policy.actions.log_prob(policy.distribution(policy.head(features), obs), taken["choice"])
        torch.testing.assert_close(found, taken["log_prob"], atol=1e-4, rtol=0)
        later[stored["version"] == version] = state["memory"]
    for (stream, total), row in row_of.items():
        if stored["obs"][row, 2] == 0:  # an episode's first step
            assert not stored["memory"][row].any()
        elif (before := row_of.get((stream, total - 1))) is not None:
            torch.testing.assert_close(columns["memory"][row], later[before], atol=1e-5, rtol=0)


def test_steps_that_were_lost_cost_an_update_that_is_named(train, capsys):
    folder = train(100).run_dir
    shutil.rmtree(folder / "replay")
    assert volery.resume(folder, steps=300).updates == 5
    assert capsys.readouterr().err.count("is skipped: replay holds") == 1


@pytest.mark.slow
def test_on_ray_no_death_or_pause_stalls_the_queue_or_breaks_the_bound(start, records, tmp_path):
    (delay := tmp_path / "delay").write_text("0.01")
    flags = [f"--algo.{key}={value}" for key, value in (SMALL | {"records": records}).items()]
    layout = "--actors.envs 2 --actors.max-lag 2 --replay.shards 2 --replay.capacity 1e5 --eval.every 0"
    steps = ROLLOUT * (400 if SOAK else 80) + 10
    flags += [*counting(delay_file=delay), *layout.split(), f"--steps={steps}", "--checkpoint.every-seconds=1"]
    run = start(tmp_path / "run", "train", ALGORITHM, *flags, "--run-dir", "run")
    run.wait_for_progress(updates=2)
    paused = run.signal_role(signal.SIGSTOP, "actor", 1)
    run.wait_for(
        lambda now: [run.role(role, 0, now).waiting_on for role in ("actor", "learner")] == ["learner", "actors"],
        "the others have reached the bound, and say whom they wait for",
    )
    paused.send_signal(signal.SIGCONT)
    for _ in range(4 if SOAK else 1):
        run.wait_for_progress(updates=2)
        victims = {role: run.signal_role(signal.SIGKILL, role) for role in ("actor", "shard", "learner")}
        for role, process in victims.items():
            run.wait_for_replacement(process, role)
    delay.unlink()
    assert max(audited_lags(run.finish(), records, steps)) <= 2
    assert "is skipped" not in run.output
