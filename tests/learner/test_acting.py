"""A recorded policy call gives what the plain one does."""

import numpy as np
import pytest
import torch
from learning import CASES, DEVICES, make_trainer, train

from volery.common.agent import Explore
from volery.learner.agent import TensorAgent, TorchAgent

ACTING = {name: {} for name in CASES if name not in ("gail", "airl", "sqil")} | {"ddpg": {"noise": "ou"}}


def observations(spec, count, rng):
    def drawn(leaf):
        shape = (count, *leaf.shape)
        return (
            leaf.draw(count, rng) if leaf.low else (rng.random(shape) * (255 if leaf.picture else 1)).astype(leaf.dtype)
        )

    return {name: drawn(leaf) for name, leaf in spec.observation.items()}


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("name", ACTING)
def test_a_recorded_call_gives_the_same_bits_across_new_weights_resets_and_schedules(name, count):
    trainer = make_trainer(name, capture=False, width=16, **ACTING[name])
    plain, fast = (
        TorchAgent(type(trainer.algorithm), trainer.config, trainer.spec, capture=each) for each in (False, True)
    )
    rng, generators = np.random.default_rng(0), [np.random.default_rng(1) for _ in range(2)]
    for step in range(16):
        if step % 8 == 0:
            train(trainer, [step])
            for agent in plain, fast:
                agent.load(trainer.policy_weights())
        obs, first = observations(trainer.spec, count, rng), (rng.random(count) < 0.3) | (step == 0)
        explores = [None if step == 11 else Explore(each, 700 * step, 0) for each in generators]
        expected, actual = (agent.act(obs, first, each) for agent, each in zip((plain, fast), explores, strict=True))
        np.testing.assert_array_equal(actual, expected, strict=True)
        np.testing.assert_equal(fast.extras, plain.extras)
    assert fast._call.is_recorded
    assert not plain._call.is_recorded


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ACTING)
def test_acting_on_tensors_agrees_with_acting_on_arrays(name, device):
    trainer = make_trainer(name, device=device, capture=False, width=16, **ACTING[name])
    train(trainer, range(2))
    arguments = type(trainer.algorithm), trainer.config, trainer.spec
    on_host = TorchAgent(*arguments, capture=False)
    on_device, exploring = (TensorAgent(*arguments, torch.device(device)) for _ in range(2))
    on_host.load(trainer.policy_weights())
    for agent in on_device, exploring:
        agent.copy_from(trainer.algorithm.policy)
    rng, explored = np.random.default_rng(0), []
    for step in range(8):
        obs, first = observations(trainer.spec, 64, rng), (rng.random(64) < 0.3) | (step == 0)
        tensors = {key: torch.from_numpy(x).to(device) for key, x in obs.items()}, torch.from_numpy(first).to(device)
        expected, actual = on_host.act(obs, first, None), on_device.act(*tensors, None)[0].cpu().numpy()
        assert np.isclose(actual, expected, rtol=1e-3, atol=1e-3).mean() > 0.95  # a near tie may go either way
        explored.append(exploring.act(*tensors, Explore(rng, 0, 0))[0].cpu().numpy() - expected)
    if name not in ("spr", "paint"):  # SPR's noise need not change the best action, and the painter has none
        assert np.any(explored[-1])
        assert not np.allclose(explored[-1], explored[-2]), "each call draws new noise"
