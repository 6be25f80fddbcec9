"""The five promises in the colocated layout."""

import json
import math
import signal
from fractions import Fraction

import numpy as np
import pytest
from audit import all_samples, assert_each_step_once, assert_exact, stored_shards
from hypothesis import given, settings
from hypothesis import strategies as st
from inline import train_counting
from learning import DEVICES
from processes import SOAK, TINY, volery

import volery as api
from volery.learner.trainer import Trainer
from volery.runs.folder import RunFolder
from volery.runs.manifest import Manifest

EXACT = {"env": "tensor_envs:Batched", "env_kwargs": {"final": "final_obs"}}
ROLLOUTS = {"width": 16, "round_steps": 48, "batch_size": 48, "epochs": 1}


@pytest.fixture
def batches(monkeypatch):
    """Every batch that an inline learner is given."""
    seen, update = [], Trainer.update

    def recording(trainer, batch, progress):
        seen.append({name: column.cpu().numpy().copy() for name, column in batch.columns.items()})
        return update(trainer, batch, progress)

    monkeypatch.setattr(Trainer, "update", recording)
    return seen


def train_rollouts(folder, steps, **settings):
    settings = {"runtime": "inline", "eval": {"every": 0}, "actors": {"envs": 5}, "algo": ROLLOUTS} | EXACT | settings
    return api.train("ppo", run_dir=folder, steps=steps, **settings)


@pytest.mark.slow
@settings(max_examples=30 if SOAK else 10)
@given(
    steps=st.integers(1, 150),
    warmup=st.integers(0, 40),
    ratio=st.sampled_from(["0.1", "0.29", "1"]),
    envs=st.sampled_from([1, 3, 7, 48]),
    shards=st.integers(1, 3),
    lag=st.sampled_from([0, 7, 256]),
    n_step=st.sampled_from([1, 12]),
    env=st.sampled_from(
        [EXACT, {"env": "toy_envs:Counting-v0"}, {"env": "tensor_envs:Vector", "env_kwargs": {"mode": "NEXT_STEP"}}]
    ),
)
def test_no_setting_deadlocks_or_miscounts(tmp_path_factory, steps, warmup, ratio, envs, shards, lag, n_step, env):
    folder, algo = (
        tmp_path_factory.mktemp("ratio"),
        {"warmup_steps": warmup, "updates_per_step": ratio, "n_step": n_step},
    )
    layout = {"actors": {"colocate": True, "envs": envs, "max_lag": lag}, "replay": {"shards": shards, "capacity": 999}}
    status = train_counting(folder / "run", steps, algo=algo, **env, **layout)
    assert (status.state, status.env_steps, status.replay_steps) == ("finished", steps, steps)
    assert status.updates == max(0, math.floor(Fraction(ratio) * (steps - warmup)))
    samples = all_samples(stored_shards(folder / "run", folder))
    assert sum(assert_each_step_once(samples).values()) == steps
    assert_exact(samples, n_step)
    if n_step == 1:
        versions = np.sort(samples["version"])
        assert (versions >= np.floor(float(ratio) * (np.arange(steps) - warmup - envs)) - lag).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("envs", "shards"), [(3, 2), (32, 2)])
def test_the_learner_samples_exactly_what_the_shards_store_across_a_resume(envs, shards, device, batches, tmp_path):
    algo = {"n_step": 3, "prioritized": True, "updates_per_step": 0.05, "batch_size": 64}
    env = EXACT | {"env_kwargs": EXACT["env_kwargs"] | {"device": device}}
    layout = {"actors": {"envs": envs, "max_lag": 4}, "replay": {"shards": shards, "capacity": 400}}
    train_counting(tmp_path / "run", 500, algo=algo, learner={"device": device}, **env, **layout)
    stored_before, _ = all_samples(stored_shards(tmp_path / "run", tmp_path)), batches.clear()
    status = api.resume(tmp_path / "run", steps=600)
    assert (status.env_steps, status.updates, status.replay_steps) == (600, 29, 400)
    stored = {
        tuple(samples["obs"][row]): (
            tuple(samples["next_obs"][row]),
            tuple(samples["action"][row]),
            samples["reward"][row],
        )
        for samples in (stored_before, all_samples(stored_shards(tmp_path / "run", tmp_path)))
        for row in range(len(samples["obs"]))
    }
    for batch in batches:
        for obs, next_obs, action, reward in zip(
            *(batch[x] for x in ("obs", "next_obs", "action", "reward")), strict=True
        ):
            assert stored[tuple(obs)] == (tuple(next_obs), tuple(action), reward)
    assert {*batches[-1]["obs"][:, 0]} & {*stored_before["obs"][:, 0]}, "the steps from before the resume are sampled"


def test_a_time_limit_without_a_final_observation_is_not_learned_from(batches, tmp_path):
    status = train_counting(tmp_path / "run", 200, env="tensor_envs:Batched", algo={"updates_per_step": 0.1})
    samples = all_samples(stored_shards(tmp_path / "run", tmp_path))
    assert sum(assert_each_step_once(samples, from_start=False).values()) == status.env_steps == 200
    for each in samples, *batches:
        assert_exact(each, has_terminal_obs=False)
    assert (samples["discount"] == 0).any()


def test_each_rollout_is_learned_from_once_and_a_resume_goes_on_from_the_last(batches, tmp_path):
    status = train_rollouts(tmp_path, 150)
    assert (status.state, status.env_steps, status.updates, status.replay_steps) == ("finished", 150, 3, 0)
    assert [role.role for role in status.roles] == ["supervisor", "learner"]
    status = api.resume(tmp_path, steps=240)
    assert (status.state, status.env_steps, status.updates) == ("finished", 240, 5)
    steps = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    assert sum(assert_each_step_once(steps, from_start=False).values()) == 240
    assert_exact(steps, discount=1.0)


def test_evaluation_shares_the_simulator_and_lets_training_episodes_finish(batches, tmp_path):
    env_kwargs = EXACT["env_kwargs"] | {"ledger": str(ledger := tmp_path / "ledger")}
    status = train_rollouts(tmp_path / "run", 4800, env_kwargs=env_kwargs, eval={"every": 48, "episodes": 5})
    assert [line.split()[:2] for line in ledger.read_text().splitlines()] == [["built", "5"], ["closed", "5"]]
    lines = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert sum("eval_return" in line for line in lines) > 2
    for batch in batches:
        assert_exact(batch, discount=1.0)
    assert max(batch["next_obs"][:, 2].max() for batch in batches) == 13
    assert not {1, 2, 3, 4, 5} & {stream for batch in batches for stream in batch["obs"][:, 0]}, "those are the test's"
    result = json.loads(volery("eval", tmp_path / "run", "--json").stdout)
    assert result["mean_return"] == status.eval_return
    assert len(ledger.read_text().splitlines()) == 4, "volery eval builds it once too"


def test_an_env_that_stays_invalid_ends_the_run_with_the_cause(tmp_path):
    with pytest.raises(api.RunFailed, match=r"env 1, step \d+ of its episode: obs holds a NaN"):
        train_rollouts(tmp_path, 10**6, env_kwargs={"fault": "nan", "at": list(range(5, 2000))})


def begin(start, folder, algorithm, *more):
    env_kwargs = {"final": "final_obs", "ledger": str(folder.with_name("ledger")), "delay": 0.01}
    env = ("--env", "tensor_envs:Batched", "--env-kwargs", json.dumps(env_kwargs), "--actors.envs", 4)
    often = ("--checkpoint.every-seconds", 1, "--eval.every", 400, "--eval.episodes", 2)
    return start(folder, "train", algorithm, *env, *often, "--steps", 10**6, "--run-dir", folder, *TINY, *more)


@pytest.mark.slow
def test_killing_the_learner_a_shard_the_store_and_the_supervisor_loses_no_acknowledged_step(start, tmp_path):
    algo = ("--algo.warmup-steps", 100, "--algo.updates-per-step", 0.5, "--algo.prioritized")
    run = begin(start, folder := tmp_path / "run", "td3", "--replay.shards", 2, "--actors.max-lag", 16, *algo)
    status = run.wait_for_progress()
    assert (tmp_path / "ledger").read_text() == f"built 4 {run.role('learner').pid}\n"
    for role in "learner", "shard":
        run.wait_for_replacement(run.signal_role(signal.SIGKILL, role), role)
        before, status = status, run.wait_for_progress()
        assert status.env_steps > before.env_steps
    run.process_with("MemoryStore").kill()
    status = run.wait_for_progress()
    run.processes()
    run.process.kill()
    run.finish(exit_status=-signal.SIGKILL)
    held = len(all_samples(stored_shards(folder, tmp_path))["obs"])
    assert held >= status.env_steps
    assert Manifest.read(RunFolder.at(folder)).checkpoints[-1].updates <= (held - 100) // 2, "its steps are stored"

    status = api.resume(folder, steps=held + 50, runtime="inline")
    assert (status.state, status.env_steps, status.updates) == ("finished", held + 50, (held - 50) // 2)
    samples = all_samples(stored_shards(folder, tmp_path))
    assert sum(assert_each_step_once(samples, from_start=False).values()) == held + 50
    assert_exact(samples)


@pytest.mark.slow
def test_a_hung_learner_goes_back_to_the_rollouts_of_its_checkpoint_and_a_stop_closes_the_simulator(start, tmp_path):
    run = begin(start, folder := tmp_path / "run", "ppo", "--algo.round-steps", 16, "--recovery.hang-seconds", 5)
    run.wait_for(lambda _: (folder / "policy" / "latest.safetensors").exists(), "there is a checkpoint")
    run.wait_for_progress(3)
    counted = run.scrape()["volery_env_steps_total",]
    run.wait_for_replacement(run.signal_role(signal.SIGSTOP, "learner"), "learner")
    assert run.scrape()["volery_env_steps_total",] >= counted, "no counter falls"
    status = run.wait_for_progress(3)
    assert status.env_steps - 16 * status.updates in (0, 16)
    assert "colocated" in volery("scale", folder, 2).stderr
    assert volery("stop", folder).returncode == 0
    status, pid = run.finish(), run.role("learner", status=status).pid
    assert (tmp_path / "ledger").read_text().splitlines()[-1] == f"closed 4 {pid}"
    finished = api.resume(folder, steps=16 * status.updates + 40, runtime="inline")
    assert (finished.state, finished.updates) == ("finished", status.updates + 2)


@pytest.mark.parametrize("colocate", [True, False])
@pytest.mark.parametrize(
    ("env", "mode", "message"),
    [("Batched", "SAME_STEP", "does not seem to reset"), ("Vector", "NEXT_STEP", "only to reset it")],
)
def test_an_env_that_does_not_reset_as_it_should_is_refused(env, mode, message, colocate, tmp_path):
    settings = {"env": f"tensor_envs:{env}", "env_kwargs": {"fault": "no_reset", "mode": mode}}
    with pytest.raises(api.RunFailed, match=message):
        train_rollouts(tmp_path, 10**4, actors={"colocate": colocate, "count": 1, "envs": 2}, **settings)
