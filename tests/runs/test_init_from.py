import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.wrappers import RescaleAction
from inline import train_counting

import volery

PAID_BY_ACTION = {"env": "toy_envs:Target", "eval": {"episodes": 50}}


def learner_state(folder):
    return safetensors.torch.load_file(max(folder.glob("checkpoints/*")) / "learner.safetensors")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    algo = {"warmup_steps": 300, "width": 64, "batch_size": 64, "tau": 0.05, "normalize_observations": True}
    return train_counting(tmp_path_factory.mktemp("source"), 1500, "td3", algo=algo, **PAID_BY_ACTION), algo


def test_the_warm_up_is_played_by_the_old_policy_and_the_critics_come_along(source, tmp_path):
    (first, algo), copy = source, shutil.copytree(source[0].run_dir, tmp_path / "copy")
    status = train_counting(tmp_path / "next", 300, "td3", algo=algo, init_from=copy, **PAID_BY_ACTION)
    assert (status.updates, status.eval_return) == (0, first.eval_return)
    assert status.episode_return > -0.15, "a random policy gets -0.8"
    old, new = learner_state(copy), learner_state(tmp_path / "next")
    name = "layers.output.weight"
    for network in "critics", "target_critics.network":
        assert torch.equal(new[f"{network}.{name}"], old[f"critics.{name}"])
    assert new["critic_optimizer.steps"] == 0
    shutil.rmtree(copy)
    assert volery.resume(tmp_path / "next", steps=310).updates == 10


def test_a_policy_file_starts_another_algorithm_within_the_new_bounds(source, tmp_path):
    first, algo = source
    unit = {"name": RescaleAction, "min_action": -1, "max_action": 1}
    file = first.run_dir / "policy" / "latest.safetensors"
    train_counting(tmp_path, 10, "ddpg", "toy_envs:Target", algo, init_from=file, wrappers=[unit])
    old, new = (volery.load_policy(folder).act([0.4, 0, 0]) for folder in (first.run_dir, tmp_path))
    np.testing.assert_allclose(new, (old - [400, 0]) / [100, 0.1], atol=1e-5)


@pytest.mark.parametrize(
    ("env", "changes", "words"),
    [
        ("toy_envs:Counting", {}, r"obs is an array of the shape \(3,\) there, and an array of the shape \(6,\) here"),
        ("toy_envs:Target", {"width": 32}, r"(?s)shape \(64, 3\), and here it is \(32, 3\).*--algo.width 64"),
        ("toy_envs:Target", {"activation": "tanh"}, "its algo.activation is relu"),
        ("toy_envs:Target", {"normalize_observations": False}, "--algo.normalize-observations True"),
    ],
)
def test_what_does_not_fit_is_refused_before_the_run_starts(source, env, changes, words, tmp_path):
    with pytest.raises(volery.UserError, match=words):
        train_counting(tmp_path / "next", 10, "td3", env, source[1] | changes, init_from=source[0].run_dir)
    assert not (tmp_path / "next").exists()
