"""PPO and REINFORCE: their arithmetic by hand, and what they learn through the inline pipeline."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from learning import make_trainer, spec_of
from policy_envs import Cue

import volery
from volery.common.errors import UserError
from volery.config.resolve import resolve
from volery.learner.losses.policy import (
    clipped_objective,
    discounted_sums,
    generalized_advantages,
    standardized,
    value_loss,
)
from volery.learner.networks.distributions import DiagGaussian, MultiCategorical
from volery.learner.networks.scaling import ReturnScale
from volery.learner.on_policy import Minibatches
from volery.learner.trainer import Trainer

QUICK = {
    "ppo": {"round_steps": 256, "epochs": 4, "learning_rate": 3e-3},
    "reinforce": {"round_steps": 128, "learning_rate": 1e-2, "baseline_steps": 3},
    "dqn": {
        "warmup_steps": 300,
        "width": 64,
        "batch_size": 64,
        "epsilon_steps": 1000,
        "learning_rate": 3e-3,
        "n_step": 1,
    },
}


def train(folder, name, env, steps, algo=None, **settings):
    settings = {"eval": {"episodes": 50, "every": 10**6}, "learner": {"device": "cpu"}} | settings
    return volery.train(
        name, env, steps=steps, runtime="inline", run_dir=folder, algo=QUICK[name] | (algo or {}), **settings
    )


def test_gae_tells_a_time_limit_from_a_terminal():
    # Two steps into a terminal, two into a time limit, and one that the round's end cuts off.
    reward, discount = torch.tensor([1.0, 2, 1, 2, 3]), torch.tensor([0.5, 0, 0.5, 0.5, 0.5])
    value, next_value = torch.tensor([1.0, 4, 1, 4, 2]), torch.tensor([4.0, 10, 4, 10, 6])
    columns, continues = (x[:, None] for x in (reward, discount, value, next_value)), torch.tensor([1, 0, 1, 0, 0]) > 0
    found = generalized_advantages(*columns, continues, gae_lambda=0.5)
    assert found[:, 0].tolist() == [2 + 0.25 * -2, -2, 2 + 0.25 * 3, 3, 4]


@given(st.lists(st.tuples(st.floats(-9, 9), st.sampled_from([0, 0.5, 1])), min_size=1, max_size=70))
def test_discounted_sums_equal_a_loop(steps):
    expected = [0.0]
    for term, factor in reversed(steps):
        expected.insert(0, term + factor * expected[0])
    terms, factors = torch.tensor(steps, dtype=torch.float64).T[..., None]
    np.testing.assert_allclose(discounted_sums(terms, factors)[:, 0], expected[:-1], atol=1e-9)


def test_the_clipped_losses_by_hand():
    ratio = torch.tensor([1.5, 0.5, 1.5, 0.5], requires_grad=True)
    loss = clipped_objective(ratio, torch.tensor([2.0, 2, -2, -2]), clip=0.25)
    assert loss.tolist() == [-2.5, -1, 3, 1.5]
    assert torch.autograd.grad(loss.sum(), ratio)[0].tolist() == [0, -2, 2, 0]
    value, old, target = torch.tensor([3.0, -1]), torch.zeros(2), torch.tensor([4.0, 4])
    assert value_loss(value, old, target, None).tolist() == [0.5, 12.5]
    assert value_loss(value, old, target, 0.5).tolist() == [3.5**2 / 2, 12.5]
    assert standardized(torch.tensor([1.0, 5])).tolist() == [-1, 1]


def test_densities_and_entropies_by_hand():
    box = spaces.Box(np.float32([300, -np.inf]), np.float32([500, np.inf]))
    gaussian, mean = DiagGaussian(spec_of(spaces.Discrete(2), box), std=2), torch.tensor([[1.0, 0]])
    assert gaussian.log_prob(mean, torch.tensor([[3.0, 0]])).item() == pytest.approx(-0.5 - math.log(8 * math.pi))
    assert gaussian.entropy(mean).item() == pytest.approx(1 + math.log(8 * math.pi))
    assert gaussian.to_env(torch.tensor([[0.5, 7], [3, -7]])).tolist() == [[450, 7], [500, -7]]

    parts = MultiCategorical(spec_of(spaces.Discrete(2), spaces.MultiDiscrete([2, 3], start=[5, -1])))
    log_probs = parts.parameters_of(torch.tensor([[1.0, 3, 9, 1, 1]]).log(), torch.tensor([[1, 1, 0, 1, 1]]) > 0)
    assert parts.log_prob(log_probs, parts.to_choice(torch.tensor([[6, 1]]))).exp().item() == pytest.approx(0.75 * 0.5)
    assert parts.entropy(log_probs).item() == pytest.approx(math.log(4) - 0.75 * math.log(3) + math.log(2))


def test_the_scale_of_returns_and_the_dealing_of_minibatches():
    (scale := ReturnScale(2, enabled=True)).observe(returns := torch.tensor([[10.0, 0], [30, 2]]))
    torch.testing.assert_close(scale.to_predicted(returns), torch.tensor([[-1.0, -1], [1, 1]]))
    torch.testing.assert_close(scale.to_returns(torch.tensor([[0.0, 3]])), torch.tensor([[20.0, 4]]))
    (dealer := Minibatches(48, 12, 3)).shuffle()
    dealt = torch.cat([dealer.take() for _ in range(4)], dim=1)
    assert sorted(dealt.flatten().tolist()) == list(range(48)) != dealt.T.flatten().tolist()
    assert (dealt.diff(dim=0) == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algo"),
    [
        ("toy_envs:Nested", {}),
        ("policy_envs:Cue", {"memory_units": 8, "sequence_steps": 8}),
        ("pixel_envs:Recall", {"memory_units": 4}),
    ],
)
def test_the_learner_computes_the_probabilities_that_the_actors_stored(env, algo, tmp_path, monkeypatch):
    """With one minibatch in a round, it is judged by the weights, statistics and memory that acted."""
    found, update = [], Trainer.update
    monkeypatch.setattr(
        Trainer, "update", lambda self, *arguments: (update(self, *arguments), found.append(self.metrics()))[0]
    )
    algo |= {"round_steps": 64, "batch_size": 64, "epochs": 1, "ratio_clip": 1e-4, "width": 16, "learning_rate": 0.01}
    train(
        tmp_path,
        "ppo",
        env,
        320,
        algo,
        actors={"count": 3, "envs": 3},
        eval={"every": 0},
        learner={"precision": "fp32"},
    )
    assert [metrics["clipped_share"] for metrics in found] == [0] * 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algo"),
    [
        ("ppo", {}),
        ("ppo", {"critic": "shared", "value_clip": 0.5, "normalize_returns": False, "normalize_advantages": False}),
        ("reinforce", {}),
        ("reinforce", {"baseline": False}),
    ],
)
def test_learns_a_trivial_task_across_a_resume(name, algo, tmp_path):
    train(tmp_path, name, "toy_envs:Target", 1000, algo | {"learning_rate_schedule": "constant"})
    steps = {"ppo": 4000, "reinforce": 8000}[name]
    status = volery.resume(tmp_path, steps=steps, actors={"count": 3}, replay={"shards": 2})
    assert status.updates == steps // QUICK[name]["round_steps"]
    assert status.eval_return > -0.04
    assert "is skipped" not in (tmp_path / "logs" / "supervisor.log").read_text()


@pytest.mark.slow
def test_only_memory_solves_a_task_that_needs_it_and_a_loaded_policy_carries_it(tmp_path):
    actors, memory = {"count": 1, "envs": 16}, {"memory_units": 16, "sequence_steps": 8}
    assert train(tmp_path / "without", "ppo", Cue, 4096, actors=actors).eval_return < 0.7
    assert train(tmp_path / "with", "ppo", Cue, 4096, memory, actors=actors).eval_return == 1
    policy, env = volery.load_policy(tmp_path / "with"), Cue()
    for seed in range(10):
        policy.reset()
        obs, _ = env.reset(seed=seed)
        for _ in range(4):
            obs, reward, *_ = env.step(policy.act(obs))
        assert reward == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "where", "parts"),
    [("ppo", "obs", [4]), ("ppo", "method", [3, 4]), ("dqn", "info", [4]), ("dqn", "obs", [3, 2])],
)
def test_a_masked_action_is_never_taken_and_the_best_allowed_one_is_learned(name, where, parts, tmp_path):
    settings = {"env_kwargs": {"where": where, "parts": parts}, "action_mask": "info" if where == "info" else "auto"}
    train(tmp_path, name, "policy_envs:Forbidding", 400, eval={"epsilon": 0.5}, actors={"envs": 8}, **settings)
    status = volery.resume(tmp_path, steps=2500, eval={"epsilon": 0})
    assert status.eval_return > -0.2
    assert "forbidden" not in (tmp_path / "logs" / "supervisor.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("later", "best"), [({"weight": 3, "discount": 1}, 0.5), ({"weight": 3, "discount": 0}, -1)])
def test_each_reward_stream_has_its_own_weight_and_discount(later, best, tmp_path):
    algo = {"reward_streams": {"reward": {}, "later": later}, "gae_lambda": 1}
    train(tmp_path, "ppo", "policy_envs:TwoWishes", 8000, algo, eval={"every": 0}, actors={"count": 1, "envs": 32})
    assert volery.load_policy(tmp_path).act([0, 0]).item() == pytest.approx(best, abs=0.15)


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("forbidding_vector", {}, "a vector env's mask must be in its observation"),
        ("mask_in_parts", {}, "action_mask has parts of its own"),
        ("mask_as_an_array", {}, "action_masks is not a method"),
        ("forbidding_with_frames", {"pixels.render": True}, "replaces the observation"),
        ("Forbidding", {"pixels.action_repeat": 2}, "may have become forbidden"),
        ("TwoWishes", {"pixels.action_repeat": 2, "algo.reward_streams": {"later": {}}}, "keeps only the last"),
    ],
)
def test_a_mask_or_a_reward_that_would_be_lost_is_refused(env, settings, words):
    with pytest.raises(UserError, match=words):
        resolve({"algorithm": "ppo", "env": f"policy_envs:{env}", "runtime": "inline"} | settings)


def test_the_adaptive_rate_follows_the_divergence_within_its_limits():
    rate = make_trainer(
        "ppo", target_kl=0.01, learning_rate=6e-3, learning_rate_schedule="constant"
    ).algorithm.adaptive_rate
    seen = []
    for divergence in 0.03, 0.01, 0.004, 0.004, 0.004:
        rate.adapt(torch.tensor(divergence))
        seen.append(rate.scheduled.item())
    assert seen == pytest.approx([4e-3, 4e-3, 6e-3, 9e-3, 1e-2])
