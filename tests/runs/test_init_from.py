import functools
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.wrappers import RescaleAction
from inline import BATCHED, train_briefly, train_counting

import volery
from volery.cli.main import main

pytestmark = pytest.mark.slow

PAID_BY_ACTION = {"env": "toy_envs:Target", "actors": BATCHED, "eval": {"episodes": 50}}


def learner_state(folder):
    return safetensors.torch.load_file(max(folder.glob("checkpoints/*")) / "learner.safetensors")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    algo = {"warmup_steps": 300, "width": 64, "batch_size": 64, "tau": 0.05, "noise_std": 0.1}
    return train_counting(tmp_path_factory.mktemp("source"), 1000, "td3", algo=algo, **PAID_BY_ACTION), algo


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


def test_critics_are_not_carried_over_into_other_units(source, tmp_path):
    algo = source[1] | {"normalize_rewards": False}
    with pytest.raises(volery.UserError, match=r"its algo\.normalize_rewards is True"):
        train_counting(tmp_path, 10, source[0].algorithm, "toy_envs:Target", algo, init_from=source[0].run_dir)


WRAPPED = {"wrappers": [{"name": "users_envs:Paid", "times": 2}], "pixels": {"stack": 2}}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Runs by algorithm and environment, with settings that are not the default of any."""
    root = tmp_path_factory.mktemp("sources")

    @functools.cache
    def source(algorithm, env):
        folder, algo = root / f"{algorithm}-{env}", {"width": 24, "depth": 3, "activation": "elu"}
        if algorithm == "bc":
            demos = root / f"demos-{env}"
            assert main(["record", str(source("ppo", env)), "--out", str(demos)]) == 0
            settings = {"demos": demos, "runtime": "inline", "eval": {"every": 0}, "algo": algo} | WRAPPED
            return volery.train("bc", f"toy_envs:{env}", run_dir=folder, steps=100, **settings).run_dir
        return train_briefly(folder, algorithm, f"toy_envs:{env}", 192, algo, eval={"every": 0}, **WRAPPED).run_dir

    return source


def actions(folder):
    (policy := volery.load_policy(folder)).reset()
    return policy.act(np.random.default_rng(0).uniform(-1, 1, (50, 3)))


@pytest.mark.parametrize(
    ("before", "after", "env"),
    [
        *(("bc", after, "Target") for after in ("sac", "td3", "ppo")),
        *(("sac", after, "Target") for after in ("td3", "ppo", "drqv2")),
        *(("td3", "sac", "Target"), ("ppo", "ddpg", "Target"), ("ppo", "reinforce", "Target")),
        *(("bc", "dqn", "Choice"), ("bc", "ppo", "Choice"), ("dqn", "ppo", "Choice")),
    ],
)
def test_another_algorithm_starts_by_acting_as_the_source_did(before, after, env, sources, tmp_path, capsys):
    source = sources(before, env)
    volery.train(after, f"toy_envs:{env}", run_dir=tmp_path, steps=2, init_from=source, runtime="inline")
    expected, span = actions(source), [200, 0.2] if env == "Target" else 1
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose((actions(tmp_path) - expected) / span, 0, atol=1e-3)
    carried = capsys.readouterr().out.rpartition("settings carried over: ")[2].partition("\n")[0]
    assert all(part in carried for part in ("algo.width = 24", "pixels.stack = 2", "users_envs:Paid")), carried


def test_new_critics_learn_before_the_policy_moves_and_the_source_may_then_go(sources, tmp_path):
    source = shutil.copytree(sources("bc", "Target"), tmp_path / "source")
    settings = {"run_dir": tmp_path / "run", "init_from": source, "runtime": "inline", "resume_if_present": True}
    volery.train("sac", "toy_envs:Target", steps=60, algo={"warmup_steps": 30}, **settings)
    state, name = learner_state(tmp_path / "run"), "layers.hidden.0.weight"
    assert torch.equal(state[f"policy.head.{name}"], learner_state(source)["policy.head.hidden.0.weight"])
    assert state["critic_optimizer.steps"] == 30
    shutil.rmtree(source)
    assert volery.train("sac", "toy_envs:Target", steps=70, algo={"warmup_steps": 30}, **settings).updates == 40
