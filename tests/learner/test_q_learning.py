"""Q-learning's arithmetic, networks and exploration."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from learning import AS_PUBLISHED, CASES, batch_for, make_trainer, spec_of, state_of, train
from torch.nn import functional

from volery.common.agent import Explore
from volery.learner.agent import TorchAgent
from volery.learner.algorithms.dqn import DQN, DQNConfig
from volery.learner.losses.td import CategoricalQValue, project
from volery.learner.networks.actions import ActionIndex
from volery.learner.networks.layers import HiddenLinear
from volery.learner.networks.q import NoisyLinear, QHead

SUPPORT = torch.tensor([-1.0, 0, 1])


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0.0, 1.0, [0.2, 0.3, 0.5]),  # every atom lands on itself
        (0.25, 0.5, [0.2 * 0.25, 0.2 * 0.75 + 0.3 * 0.75 + 0.5 * 0.25, 0.3 * 0.25 + 0.5 * 0.75]),  # to -¼, ¼ and ¾
        (1.0, 1.0, [0, 0.2, 0.8]),  # the last is clamped
        (-0.4, 0.0, [0.4, 0.6, 0]),  # a terminal
        (-7.0, 0.9, [1, 0, 0]),
    ],
)
def test_the_categorical_projection(reward, discount, expected):
    result = project(SUPPORT, torch.tensor([[0.2, 0.3, 0.5]]), torch.tensor([reward]), torch.tensor([discount]))
    assert result[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_the_categorical_loss_is_a_cross_entropy_and_its_error_a_divergence():
    returns, logits = CategoricalQValue(3, (-1, 1)), torch.tensor([[0.25, 0.25, 0.5]]).log() + 3
    loss, error = returns.loss(logits, torch.tensor([[0.0, 0.5, 0.5]]))
    assert [loss.item(), error.item(), returns.mean(logits).item()] == pytest.approx(
        [1.5 * math.log(2), 0.5 * math.log(2), 0.25]
    )


def test_a_noisy_layer_equals_noise_on_its_weights():
    layer, x, drawn = NoisyLinear(HiddenLinear, 4, 9, std=0.5), torch.randn(2, 4), torch.randn(13)
    assert (layer.std.weight.unique().item(), layer.std.bias.unique().item()) == pytest.approx((0.5 / 2, 0.5 / 3))
    of_inputs, of_outputs = (drawn.sign() * drawn.abs().sqrt()).split([4, 9])
    weight = layer.mean.weight + layer.std.weight * of_outputs.outer(of_inputs)
    torch.testing.assert_close(layer(x, lambda _: drawn), x @ weight.T + layer.mean.bias + layer.std.bias * of_outputs)
    torch.testing.assert_close(layer(x, None), layer.mean(x))


def plain_values(parameters, x, dueling):
    def linear(name, inputs):
        return functional.linear(inputs, parameters[f"{name}.mean.weight"], parameters[f"{name}.mean.bias"])

    hidden = linear("hidden.0", x).relu()
    if not dueling:
        return linear("advantage", hidden)
    advantage = linear("advantage", hidden[:, :64])
    return linear("value", hidden[:, 64:]) + advantage - advantage.mean(1, keepdim=True)


@pytest.mark.parametrize(("double", "dueling", "loss"), [(False, False, "squared"), (True, True, "huber")])
def test_dqn_equals_the_plain_update(double, dueling, loss):
    settings = {"depth": 1, "learning_rate": 0.02, "adam_epsilon": 0.01, "max_gradient_norm": 1.0}
    trainer = make_trainer("dqn", double=double, dueling=dueling, q_loss=loss, **settings, **AS_PUBLISHED)
    online = copy.deepcopy(dict(trainer.algorithm.policy.network.head.named_parameters()))
    optimizer, norms = torch.optim.Adam(online.values(), 0.02, eps=0.01), []
    for number in range(8):
        if number % 3 == 0:
            old = copy.deepcopy(online)
        batch, rows = batch_for(trainer, number), torch.arange(32)
        with torch.no_grad():
            best = plain_values(online if double else old, batch.next_obs["obs"], dueling).argmax(1)
            target = batch.reward + batch.discount * plain_values(old, batch.next_obs["obs"], dueling)[rows, best]
        value = plain_values(online, batch.obs["obs"], dueling)[rows, batch.action + 1]
        each = (
            (value - target) ** 2 if loss == "squared" else 2 * functional.huber_loss(value, target, reduction="none")
        )
        optimizer.zero_grad()
        (batch.weight * each).mean().backward()
        norms.append(torch.nn.utils.clip_grad_norm_(online.values(), 1.0))
        optimizer.step()
        torch.testing.assert_close(trainer.update(batch, 0.0), (value - target).detach().abs(), atol=1e-4, rtol=0)
    assert max(norms) > 1
    torch.testing.assert_close(
        dict(trainer.algorithm.policy.network.head.named_parameters()), online, atol=1e-5, rtol=0
    )


def test_two_streams_pass_their_gradient_on_divided_by_root_two():
    head, x = QHead(5, 3, DQNConfig(depth=1, width=64)), torch.randn(4, 5, requires_grad=True)
    (expected,) = torch.autograd.grad(plain_values(dict(head.named_parameters()), x, True).square().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(head(x, None).square().sum(), x)[0], expected / math.sqrt(2))


@pytest.mark.parametrize("switches", list(itertools.product([False, True], repeat=4)))
def test_the_additions_are_independent(switches):
    trainer = make_trainer("dqn", **dict(zip(["double", "dueling", "noisy", "categorical"], switches, strict=True)))
    before, after = state_of(trainer), train(trainer, range(4))
    assert [key for key, _ in trainer.algorithm.named_parameters() if torch.equal(before[key], after[key])] == []


@pytest.mark.parametrize(
    ("settings", "env_steps", "slot", "epsilon"),
    [
        ({}, 0, 0, 1.0),
        ({}, 5_000, 3, 0.525),
        ({}, 10**6, 0, 0.05),
        ({"epsilon_steps": 0}, 0, 0, 0.05),
        ({"exploration": "ladder"}, 0, 0, 0.4),
        ({"exploration": "ladder"}, 10**6, 9, 0.16),
        ({"exploration": "ladder", "ladder_rungs": 2}, 0, 1, 0.4**8),
    ],
)
def test_epsilon(settings, env_steps, slot, epsilon):
    config, explore = DQNConfig(width=8, **settings), Explore(np.random.default_rng(0), env_steps, slot)
    agent, obs, first = (
        TorchAgent(DQN, config, CASES["dqn"][1]),
        {"obs": np.ones((9000, 5), np.float32)},
        np.ones(9000, bool),
    )
    assert config.epsilon(explore) == pytest.approx(epsilon)
    differs = agent.act(obs, first, explore) != agent.act(obs, first, None)
    assert differs.mean() == pytest.approx(epsilon * 2 / 3, abs=0.015)


def test_actors_draw_their_own_weight_noise_at_each_step_and_evaluation_none():
    agent = TorchAgent(DQN, DQNConfig(noisy=True, noisy_std=2, epsilon_start=0, epsilon_end=0), CASES["dqn"][1])
    obs, first, explore = (
        {"obs": np.ones((1, 5), np.float32)},
        np.ones(1, bool),
        Explore(np.random.default_rng(0), 0, 0),
    )
    assert {agent.act(obs, first, explore).item() for _ in range(60)} == {-1, 0, 1}
    assert len({agent.act(obs, first, None).item() for _ in range(20)}) == 1


@pytest.mark.parametrize(
    "space", [spaces.Discrete(4, start=7), spaces.MultiDiscrete([2, 3], start=[-1, 5]), spaces.MultiBinary([2, 1])]
)
def test_every_discrete_action_has_one_index(space):
    index = ActionIndex(spec_of(spaces.Discrete(2), space))
    actions = index.to_env(torch.arange(index.count))
    assert all(space.contains(action) for action in actions.numpy())
    assert len(actions.unique(dim=0)) == index.count >= 4
    assert index.to_index(actions).tolist() == list(range(index.count))
    assert 0 <= index.to_index(torch.zeros_like(actions)[None])[0, 0] < index.count


@pytest.mark.parametrize("depth", [1, 3])
def test_acting_ranks_the_actions_as_the_whole_dueling_network_does(depth):
    head, features = QHead(5, 4, DQNConfig(width=8, depth=depth)), torch.randn(50, 5)
    difference = head(features, None) - head.for_choosing(features, None)
    assert difference.abs().min() > 0, "the value stream is left out"
    assert difference.std(dim=1).max() < 1e-6
