"""Interventions in an environment: the executed action is stored, and sampled with the demonstrations."""

import numpy as np
import pytest
from audit import all_samples, assert_exact, stored_shards
from gymnasium import spaces
from inline import recording_batches, train_counting
from toy_envs import LOW

import volery
from volery.actors.interventions import InterventionKey
from volery.actors.spaces import action_spec
from volery.cli.main import main
from volery.common.chunk import concatenate
from volery.demos.file import Demos

pytestmark = pytest.mark.slow

ALGO = {"batch_size": 32, "updates_per_step": 0.1, "warmup_steps": 300}


def train_helped(folder, steps=500, env="toy_envs:Helped", algo=None, **settings):
    return train_counting(folder, steps, env=env, algo=ALGO | (algo or {}), intervention_key="executed", **settings)


def is_helped(obs):
    return obs[..., 3] % 5 == 0


@pytest.mark.parametrize("mode", [None, "NEXT_STEP", "SAME_STEP"])
def test_the_executed_action_is_stored_and_fills_half_of_each_batch_also_after_a_resume(mode, tmp_path, monkeypatch):
    env = {"env": "toy_envs:helped_vector", "env_kwargs": {"mode": mode}} if mode else {}
    layout = {"actors": {"count": 2, "envs": 2}, "replay": {"shards": 2, "capacity": 640, "mirror": mode is None}}
    status = train_helped(tmp_path / "run", **env, **layout)
    assert status.intervention_rate == pytest.approx(0.2, abs=0.01)
    stored = all_samples(stored_shards(tmp_path / "run", tmp_path))
    assert_exact(stored)
    assert list(stored["intervened"]) == list(is_helped(stored["obs"]))

    batches = recording_batches(monkeypatch)
    volery.resume(tmp_path / "run", steps=560, replay={"shards": 3})
    obs = np.array([batch["obs"] for batch in batches])
    assert is_helped(obs[:, :16]).all()
    assert len(np.unique(obs[:, :16].reshape(-1, 6), axis=0)) > 40
    assert is_helped(obs[:, 16:]).mean() < 0.4
    assert_exact(concatenate(batches))


def test_demonstrations_and_interventions_are_drawn_as_one_set(tmp_path, monkeypatch):
    states, flags = np.full((200, 6), -1, np.float32), np.ones(200, bool)
    np.savez(
        tmp_path / "demos.npz", states=states, actions=np.tile(LOW, (200, 1)), rewards=flags * 1.0, terminated=flags
    )
    batches = recording_batches(monkeypatch)
    train_helped(tmp_path / "run", algo={"warmup_steps": 499, "updates_per_step": 60}, demos=tmp_path / "demos.npz")
    obs = np.array([batch["obs"] for batch in batches])
    is_demo = obs[..., 0] == -1
    assert (is_demo | is_helped(obs))[:, :16].all()
    assert not is_demo[:, 16:].any()
    assert is_demo[:, :16].mean() == pytest.approx(200 / (200 + 100), abs=0.06)


def test_a_few_interventions_do_not_fill_half_of_a_batch(tmp_path, monkeypatch):
    batches = recording_batches(monkeypatch)
    train_helped(tmp_path, env_kwargs={"every": 10**6})
    is_first = np.array([batch["obs"][:, 3] == 0 for batch in batches])
    assert is_first[:, :2].all(), "each of the two actors has one"
    assert is_first[:, 2:].mean() < 0.05


def test_a_recording_holds_the_executed_actions(tmp_path):
    train_helped(tmp_path / "run", 5)
    assert main(["record", str(tmp_path / "run"), "--out", str(tmp_path / "demos")]) == 0
    rows = Demos.read(tmp_path / "demos").rows
    assert (rows["obs"][~rows["first"], 4] == 500).any()
    np.testing.assert_array_equal(rows["action"], rows["obs"][:, 4:])


def test_a_key_that_never_appears_is_named(tmp_path, capsys):
    train_counting(tmp_path, 30, intervention_key="human")
    assert "intervention_key is human, but no step's info" in capsys.readouterr().err


@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.MultiBinary(1), spaces.Box(0, 1)])
def test_a_flag_is_no_action(space):
    with pytest.raises(ValueError, match="true or false"):
        InterventionKey("human", action_spec(space)).read({"human": False})


@pytest.mark.parametrize("executed", [[600, 0], [400], ["nan", 0]])
def test_an_invalid_executed_action_makes_a_bad_step(executed, tmp_path):
    status = train_helped(tmp_path / "run", 200, env_kwargs={"every": 50, "executed": executed})
    assert status.bad_steps >= 4
    assert (all_samples(stored_shards(tmp_path / "run", tmp_path))["obs"][:, 3] % 50).all()


@pytest.mark.parametrize(
    ("algorithm", "settings", "cause"),
    [("ppo", {}, "cannot take interventions"), ("sac", {"pixels": {"action_repeat": 2}}, "action-repeat 1")],
)
def test_what_cannot_store_the_executed_action_is_refused(algorithm, settings, cause):
    with pytest.raises(volery.UserError, match=cause):
        volery.train(algorithm, "toy_envs:Helped", intervention_key="executed", **settings)
