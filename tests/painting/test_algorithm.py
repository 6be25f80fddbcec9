"""The painter's arithmetic, on cases worked by hand."""

import numpy as np
import pytest
import torch
from learning import batch_for, make_trainer, state_of

from volery.learner.backend.backend import TrainingProgress
from volery.painting.networks import NeuralRenderer
from volery.painting.rewards import L2Reward, wgan_gp_loss


def test_the_gradient_penalty_and_its_own_gradient():
    weight = torch.tensor(1.0, requires_grad=True)
    real, fake, mix = (
        torch.tensor([[6.0, 8.0], [0.0, 1.0]]),
        torch.tensor([[0.0, 0.0], [0.0, 5.0]]),
        torch.tensor([0.5, 0.75]),
    )
    # The score w |x|² / 2 has the slope w x. The points between are (3, 4) and (0, 2), whose norms are 5 and 2.
    loss, distance, penalty = wgan_gp_loss(lambda x: weight * x.square().sum(1) / 2, real, fake, mix)
    assert (penalty.item(), distance.item()) == ((4**2 + 1**2) / 2, (50 + 0.5) / 2 - 12.5 / 2)
    assert loss.item() == 10 * 8.5 - 19
    assert torch.autograd.grad(loss, weight)[0].item() == pytest.approx(10 * (2 * 4 * 5 + 2 * 1 * 2) / 2 - 19)


def test_the_l2_reward():
    target, before, after = (torch.tensor(x).view(2, 1, 1, 1) for x in ([0.5, 0.0], [0.1, 0.2], [0.4, 0.1]))
    np.testing.assert_allclose(L2Reward()(target, before, after), [(0.16 - 0.01) / 0.25, 0.03 / 0.01], rtol=1e-5)


def test_the_wgan_reward_is_the_slow_copy_s_gain():
    reward = make_trainer("paint").algorithm.reward
    reward.slow_copy.network.forward = lambda pair: (10 * pair[:, 0] + pair[:, 3]).mean(dim=(1, 2))
    assert reward(*(torch.full((1, 3, 8, 8), x) for x in (0.5, 0.25, 1.0))).item() == 0.75


def test_the_neural_renderer_lays_strokes_in_order():
    renderer = NeuralRenderer(8, 4)
    renderer.forward = lambda shapes: torch.zeros(len(shapes), 8, 8)  # half of each pixel
    bundle = torch.cat([torch.zeros(1, 2, 10), torch.tensor([[[1.0, 0, 0], [0, 0, 1]]])], dim=2)
    assert renderer.paint(torch.zeros(1, 3, 8, 8), bundle)[0, :, 0, 0].tolist() == [0.25, 0, 0.5]


def test_the_critic_is_fitted_to_the_discounted_q_of_the_next_state():
    algorithm = (trainer := make_trainer("paint", reward="l2")).algorithm
    algorithm.reward.forward = lambda target, before, after: before[:, 0, 0, 0]
    with torch.no_grad():
        algorithm.critic.output.bias.fill_(2)
        algorithm.target_critic.network.output.bias.fill_(5)
    batch = batch_for(trainer, 0)
    reward, next_reward = (obs["obs/canvas"][:, 0, 0, 0] / 255 for obs in (batch.obs, batch.next_obs))
    error, update = 2 - batch.discount * (next_reward + 5), algorithm.update_critic(batch)
    assert 0 in batch.discount
    torch.testing.assert_close(update.errors, error.abs())
    torch.testing.assert_close(update.metrics["critic_loss"], (batch.weight * error**2).mean())
    torch.testing.assert_close(update.metrics["q_value"], 2 + reward.mean())


def test_the_renderer_learns_only_beforehand_and_the_rest_only_afterwards():
    trainer = make_trainer("paint", renderer_updates=10, renderer_learning_rate=1)

    def changed_by(action):
        before = state_of(trainer)
        action()
        return {name.partition(".")[0] for name, x in state_of(trainer).items() if not torch.equal(x, before[name])}

    assert changed_by(trainer.prepare) == {"renderer", "renderer_optimizer"}
    trainer = make_trainer("paint")
    learned = changed_by(lambda: trainer.update(batch_for(trainer, 0), 0))
    assert learned >= {"policy", "critic", "reward", "target_policy", "target_critic"}
    assert "renderer" not in learned


def test_the_learning_rates_are_cut_as_in_the_paper():
    trainer, rates = make_trainer("paint", renderer_updates=5), []
    while not trainer.is_prepared:
        trainer.prepare()
        rates.append(trainer.algorithm.renderer_rate.item())
    assert rates == pytest.approx([1e-4, 1e-4, 1e-5, 1e-5, 1e-6])
    schedule = trainer.config.with_cuts(9)
    assert [schedule(TrainingProgress(updates)) for updates in (99_999, 100_000, 200_000, 400_000)] == [9, 3, 1, 1]
