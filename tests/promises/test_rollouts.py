"""The promises for replay as fresh rollouts."""

import filecmp
import shutil
import signal

import numpy as np
import pytest
from audit import all_samples, assert_each_step_once, assert_exact, stored_shards
from processes import SOAK, counting

import volery
from volery.learner.trainer import Trainer

SMALL = {"round_steps": 60, "batch_size": 30, "epochs": 1, "width": 8}


def train(folder, steps, env="toy_envs:Counting", **settings):
    return volery.train(
        "ppo", env, run_dir=folder, steps=steps, runtime="inline", algo=SMALL, eval={"every": 0}, **settings
    )


@pytest.mark.parametrize(
    ("actors", "envs", "shards", "mode"), [(1, 1, 1, None), (3, 7, 3, None), (2, 4, 2, "NEXT_STEP"), (1, 100, 2, None)]
)
def test_each_rollout_is_exact_fresh_and_used_once(actors, envs, shards, mode, tmp_path, monkeypatch):
    rounds, update = [], Trainer.update
    monkeypatch.setattr(
        Trainer, "update", lambda self, batch, *rest: rounds.append(batch) or update(self, batch, *rest)
    )
    env = {"env": "toy_envs:counting_vector", "env_kwargs": {"mode": mode}} if mode else {}
    status = train(tmp_path / "run", 625, actors={"count": actors, "envs": envs}, replay={"shards": shards}, **env)
    assert (status.env_steps, status.updates, len(rounds)) == (625, 10, 10)

    stored = all_samples(stored_shards(tmp_path / "run", tmp_path))
    assert_each_step_once(stored, from_start=envs == 1)
    assert_exact(stored, discount=1.0)
    assert np.bincount(stored["version"]).tolist() == [60] * 10 + [25]
    for version, batch in enumerate(rounds):
        obs, later = batch.obs["obs"].numpy(), batch.next_obs["obs"].numpy()
        assert sorted(obs.tolist()) == sorted(stored["obs"][stored["version"] == version].tolist())
        has_successor = (later[:, None, :4] == obs[:, :4]).all(axis=2).any(axis=1)
        assert batch.columns["continues"].tolist() == has_successor.tolist()
        np.testing.assert_array_equal(later[has_successor], obs[np.flatnonzero(has_successor) + 1])


def test_a_restarted_learner_comes_to_the_same_weights(tmp_path, monkeypatch):
    plain, update, failed = train(tmp_path / "plain", 600, actors={"count": 1}), Trainer.update, []

    def fail_once(self, *arguments):
        if self.updates == 6 and not failed:
            failed.append(self)
            raise OSError("a fault")
        return update(self, *arguments)

    monkeypatch.setattr(Trainer, "update", fail_once)
    restarted = train(tmp_path / "restarted", 600, actors={"count": 1})
    assert sum(role.restarts for role in restarted.roles) == 1
    assert filecmp.cmp(*(run.run_dir / "policy" / "latest.safetensors" for run in (plain, restarted)), shallow=False)


def test_a_rollout_that_was_lost_is_passed_over_and_named(tmp_path, capsys):
    train(tmp_path, 100)
    shutil.rmtree(tmp_path / "replay")
    assert volery.resume(tmp_path, steps=240).updates == 4
    assert [line for line in capsys.readouterr().err.splitlines() if "is skipped" in line] == [
        "warning: rollout 2 is skipped: replay holds 20 of its 60 steps"
    ]


@pytest.mark.slow
def test_on_ray_no_death_stalls_a_rollout_or_changes_its_size(start, tmp_path):
    (delay := tmp_path / "delay").write_text("0.03")
    flags = [f"--algo.{key}={value}" for key, value in SMALL.items()]
    layout = "--actors.count 2 --actors.envs 4 --replay.shards 2 --replay.capacity 1e5 --eval.every 0"
    rounds = 100 if SOAK else 30
    flags += [f"--steps={60 * rounds + 10}"]
    run = start(
        tmp_path / "run", "train", "ppo", *counting(delay_file=delay), *flags, *layout.split(), "--run-dir", "run"
    )
    run.wait_for_progress(updates=2)
    victims = {role: run.signal_role(signal.SIGKILL, role) for role in ("actor", "shard", "learner")}
    for role, process in victims.items():
        run.wait_for_replacement(process, role)
    delay.unlink()
    status = run.finish()
    assert (status.env_steps, status.updates, "is skipped" in run.output) == (60 * rounds + 10, rounds, False)
    stored = all_samples(stored_shards(run.folder, tmp_path))
    assert_each_step_once(stored, from_start=False)
    assert_exact(stored, discount=1.0)
    assert np.bincount(stored["version"]).tolist() == [60] * rounds + [10]
