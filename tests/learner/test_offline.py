"""IQL, TD3+BC and RLPD: their losses worked by hand, and learning from logged data."""

import json
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from inline import recording_batches
from learning import AS_PUBLISHED, fixed_batch, image_space, make_trainer
from torch import tensor
from toy_envs import Target

import volery
from volery.actors.space_descriptions import spaces_to_json
from volery.cli.main import main
from volery.config.resolve import resolve
from volery.learner.losses.offline_rl import advantage_weights, cloning_regularized_loss, expectile_loss

SMALL = {"width": 32, "batch_size": 64, "tau": 0.05, "policy_learning_rate": 3e-3, "critic_learning_rate": 3e-3}


def test_the_expectile_loss():
    assert expectile_loss(tensor([2.0, -2.0, 0.0]), 0.7).tolist() == pytest.approx([2.8, 1.2, 0])


def test_advantage_weights_are_capped():
    assert advantage_weights(tensor([0.0, -1.0, 1.0, 50.0]), 3, 100).tolist() == pytest.approx(
        [1, math.e**-3, math.e**3, 100]
    )


def test_td3bc_s_loss_holds_its_weight_constant():
    value, action = tensor([1.0, -3.0], requires_grad=True), tensor([[0.5, 0.0], [0.0, 1.0]])
    loss = cloning_regularized_loss(value, action, torch.zeros(2, 2), alpha=2.5)
    assert loss.item() == pytest.approx(2.5 / 2 * 1 + (0.25 + 1) / 4)
    assert torch.autograd.grad(loss, value)[0].tolist() == pytest.approx([-0.625, -0.625])


def make_constant(critics, values):
    """So that each critic predicts its value everywhere."""
    with torch.no_grad():
        critics.layers.output.weight.zero_()
        critics.layers.output.bias.view(-1).copy_(tensor(values))


def test_an_update_of_iql():
    iql, batch = make_trainer("iql", **AS_PUBLISHED, initial_std=1.0).algorithm, fixed_batch(0)
    for critics, values in (iql.critics, [1.0, 2.0]), (iql.target_critics.network, [4.0, 3.5]), (iql.value, [3.0]):
        make_constant(critics, values)
    metrics = iql.update_value_and_policy(batch).metrics
    assert metrics["value_loss"] == pytest.approx(batch.weight.mean().item() * 0.7 * 0.5**2)
    # A new policy is a standard normal in each of the two dimensions.
    unit = (batch.action - tensor([400, 0])) / tensor([100, 0.1])
    likelihood = -unit.square().sum(1) / 2 - math.log(2 * math.pi)
    assert metrics["policy_loss"] == pytest.approx(
        -(batch.weight * math.exp(3 * 0.5) * likelihood).mean().item(), rel=1e-4
    )

    make_constant(iql.value, [3.0])
    errors = tensor([[1.0], [2.0]]) - (batch.reward + batch.discount * 3)
    assert iql.update_critics(batch).metrics["critic_loss"] == pytest.approx(
        (batch.weight * errors**2).mean().item(), rel=1e-5
    )


def test_td3bc_clones_the_data_s_actions_in_the_policy_s_units():
    td3bc, batch = make_trainer("td3bc", **AS_PUBLISHED).algorithm, fixed_batch(0)
    make_constant(td3bc.critics, [-4.0, 9.0])
    unit = (batch.action - tensor([400, 0])) / tensor([100, 0.1])
    expected = 2.5 + (td3bc.policy.head(batch.obs["obs"]) - unit).square().mean().item()
    assert td3bc.update_policy(batch).metrics["policy_loss"] == pytest.approx(expected, rel=1e-4)


def test_an_ensemble_bootstraps_from_a_random_pair_and_its_policy_uses_the_mean():
    settings = {"critics": 4, "backup_entropy": False, "temperature": 1e-9}
    sac, batch = make_trainer("sac", **AS_PUBLISHED, **settings).algorithm, fixed_batch(0)
    make_constant(sac.target_critics.network, [1.0, 2.0, 3.0, 4.0])
    lowest = [(sac.soft_target(batch, batch.reward * 0) / 0.9).max().round().int().item() for _ in range(600)]
    assert np.bincount(lowest, minlength=5)[1:] / 600 == pytest.approx([3 / 6, 2 / 6, 1 / 6, 0], abs=0.07)
    make_constant(sac.critics, [1.0, 2.0, 3.0, 6.0])
    assert sac.update_policy(batch).metrics["policy_loss"] == pytest.approx(-3)


@pytest.mark.parametrize(
    ("observation", "expected"), [(image_space(40, 40, 3), (1, 2)), (gym.spaces.Box(0, 1), (2, 20))]
)
def test_the_rlpd_preset_follows_the_observation(observation, expected):
    spaces = spaces_to_json(observation, gym.spaces.Box(-1, 1))
    algo = resolve({"algorithm": "sac", "presets": "rlpd", "listen": "localhost:1", "spaces": spaces}).config.algo
    assert (algo.target_critics, algo.updates_per_step, algo.critics, algo.demo_share) == (*expected, 10, 0.5)


@pytest.fixture(scope="module")
def random_data(tmp_path_factory):
    """Random actions, from which cloning learns nothing."""
    env, steps = Target(), []
    env.action_space.seed(0)
    obs = env.reset(seed=0)[0].copy()
    for _ in range(2000):
        following, reward, terminated, truncated, _ = env.step((action := env.action_space.sample()).copy())
        steps.append((obs, action, reward, following.copy(), terminated, truncated))
        obs = (env.reset()[0] if terminated or truncated else following).copy()
    names = "states", "actions", "rewards", "next_states", "terminated", "truncated"
    file = tmp_path_factory.mktemp("data") / "random.npz"
    np.savez(file, **dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True)))
    return file


def train(algorithm, folder, data, env=None, algo=None, **settings):
    algo = SMALL | (algo or {})
    return volery.train(algorithm, env, demos=data, run_dir=folder, runtime="inline", algo=algo, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "algo"), [("iql", {"inverse_temperature": 10}), ("td3bc", {"value_weight": 10})])
def test_it_beats_its_data_without_an_environment(algorithm, algo, random_data, tmp_path):
    status = train(algorithm, tmp_path / "run", random_data, algo=algo, steps=400)
    assert (status.env_steps, status.updates, status.eval_return) == (0, 400, None)
    assert volery.resume(tmp_path / "run", steps=600).updates == 600
    with pytest.raises(volery.UserError, match="Add --env ID"):
        volery.evaluate(tmp_path / "run")
    with pytest.raises(volery.UserError, match="does not have the spaces"):
        volery.evaluate(tmp_path / "run", "Pendulum-v1")
    assert volery.evaluate(tmp_path / "run", "toy_envs:Target", 50).mean_return > -0.08


@pytest.mark.slow
def test_going_on_online(random_data, tmp_path, monkeypatch):
    batches, logged = recording_batches(monkeypatch), {row.tobytes() for row in np.load(random_data)["actions"]}
    algo = {"pretrain_updates": 300, "warmup_steps": 40, "value_weight": 10}
    train(
        "td3bc", tmp_path, random_data, "toy_envs:Target", algo, steps=60, eval={"episodes": 20}, actors={"max_lag": 8}
    )
    status = volery.resume(tmp_path, steps=100)
    shares = [np.mean([action.tobytes() in logged for action in batch["action"]]) for batch in batches]
    assert shares == [1] * 300 + [0.5] * 60
    assert (status.env_steps, status.updates) == (100, 360)
    assert status.episode_return > -0.2, "the warm-up was not random"
    rows = [
        row for row in map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()) if "eval_return" in row
    ]
    assert [row["eval_updates"] for row in rows[:2]] == [0, 300]
    assert min(row["eval_return"] for row in rows[1:]) > -0.1


@pytest.mark.slow
def test_bounds_from_data_are_never_stretched(tmp_path):
    rng, flags = np.random.default_rng(0), np.ones(50, bool)
    np.savez(
        tmp_path / "data.npz", states=rng.random((50, 3)), actions=rng.random(50), rewards=flags * 1.0, terminals=flags
    )
    (tmp_path / "sweep.toml").write_text(
        f'demos = "{tmp_path}/data.npz"\nsteps = 2\nruntime = "inline"\nalgorithm = "td3bc"\n[grid]\nseed = [0]'
    )
    assert main(["sweep", str(tmp_path / "sweep.toml"), "--dir", str(tmp_path / "sweep")]) == 0
    (run,) = (file.parent for file in tmp_path.glob("sweep/**/manifest.json"))
    assert volery.evaluate(run, "Pendulum-v1", 1).lengths == [200]
    with pytest.raises(volery.UserError, match="would be stretched"):
        volery.train("td3", "Pendulum-v1", init_from=run, runtime="inline", run_dir=tmp_path / "online")


@pytest.mark.slow
def test_a_recording_brings_its_spaces(random_data, tmp_path):
    train("iql", tmp_path / "first", random_data, steps=2, eval={"env": "toy_envs:Target", "episodes": 1})
    assert main(["record", str(tmp_path / "first"), "--out", str(tmp_path / "recorded")]) == 0
    train("td3bc", tmp_path / "second", tmp_path / "recorded", steps=2)
    first, second = (volery.load_policy(tmp_path / name).spec for name in ("first", "second"))
    assert first.matches(second)
    assert second.action.high[0] == 500


@pytest.mark.parametrize(
    ("algorithm", "rewards", "settings", "cause"),
    [
        ("iql", None, {}, "data.npz has no rewards, which iql needs"),
        ("td3bc", 0, {}, "data.npz has no rewards other than 0"),
        ("iql", 1, {"algo": {"pretrain_updates": 5}}, "no environment was given"),
        ("sac", 1, {}, "no environment was given"),
        ("iql", 1, {"data": None, "env": "Pendulum-v1"}, "learns from logged data"),
        ("iql", 1, {"eval": {"every": 5}}, "give --eval.env"),
    ],
)
def test_what_cannot_be_learned_from_is_refused(algorithm, rewards, settings, cause, random_data, tmp_path):
    arrays = dict(np.load(random_data))
    kept = arrays.pop("rewards")
    np.savez(tmp_path / "data.npz", **arrays, **({} if rewards is None else {"rewards": kept * rewards}))
    with pytest.raises(volery.UserError, match=cause):
        train(algorithm, tmp_path / "run", **{"data": tmp_path / "data.npz"} | settings)
