import math

import pytest
import torch
from torch import distributions, tensor

from volery.learner.losses.policy import squashed_gaussian
from volery.learner.losses.td import CriticDistributions, project, smoothed_action, td_loss, td_target


def test_td_target():
    assert td_target(tensor([1.0, 2.0]), tensor([0.5, 0.0]), tensor([10.0, 10.0])).tolist() == [6, 2]


@pytest.mark.parametrize(
    ("kind", "expected"), [("squared", (0.25 + 4.5 + 1 + 0) / 4), ("huber", (0.25 + 2.5 + 1 + 0) / 4)]
)
def test_td_loss(kind, expected):
    assert td_loss(tensor([[0.5, -3.0], [1.0, 0.0]]), tensor([1.0, 0.5]), kind).item() == expected


def test_smoothing_clips_the_noise_and_then_the_action():
    action = smoothed_action(tensor([0.0, 0.0, 0.9]), tensor([1.0, -9.0, 1.0]), std=0.2, clip=0.5)
    assert action.tolist() == pytest.approx([0.2, -0.5, 1.0])


def test_squashed_density_at_the_centre():
    action, log_density = squashed_gaussian(torch.zeros(1, 2), torch.full((1, 2), math.log(2)), torch.zeros(1, 2))
    assert action.tolist() == [[0, 0]]
    assert log_density.item() == pytest.approx(-2 * math.log(2 * math.sqrt(2 * math.pi)))


def test_squashed_density_is_the_transformed_normal_s():
    mean, log_std, noise = torch.randn(3, 50, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 2
    action, log_density = squashed_gaussian(mean, log_std, noise)
    normal = distributions.Normal(mean, log_std.exp())
    expected = distributions.TransformedDistribution(normal, distributions.TanhTransform()).log_prob(action).sum(1)
    torch.testing.assert_close(log_density, expected)


def test_squashed_density_is_finite_where_tanh_saturates():
    assert squashed_gaussian(tensor([[-80.0, 80.0]]), torch.zeros(1, 2), torch.zeros(1, 2))[1].isfinite().all()


def test_a_large_batch_is_projected_as_its_parts_are():
    torch.manual_seed(0)
    support, probabilities = torch.linspace(-5, 5, 101), torch.randn(400, 101).softmax(1)
    reward, discount = 4 * torch.randn(400), 0.9 * (torch.rand(400) > 0.2)
    reward[:3], discount[:3] = tensor([-5.0, 0.0, 5.0]), 0  # exactly on an atom
    parts = [
        project(support, *each) for each in zip(*(x.split(50) for x in (probabilities, reward, discount)), strict=True)
    ]
    torch.testing.assert_close(project(support, probabilities, reward, discount), torch.cat(parts), atol=2e-5, rtol=0)


def test_distributional_critics_bootstrap_from_the_lower_mean_of_each_sample():
    values = CriticDistributions(3)
    values.returns.support.copy_(tensor([-1.0, 0, 1]))
    values.returns.follows_targets = False
    low, high = tensor([0.5, 0.5, 1e-9]).log(), tensor([1e-9, 0.5, 0.5]).log()
    outputs = torch.stack([torch.stack([low, high]), torch.stack([high, low])])
    torch.testing.assert_close(values.mean(outputs), tensor([[-0.5, 0.5], [0.5, -0.5]]))
    target = values.target(outputs, tensor([0.0, 1.0]), tensor([0.5, 1.0]))
    torch.testing.assert_close(target, tensor([[0.25, 0.75, 0], [0, 0.5, 0.5]]))
    loss, errors = values.loss(torch.zeros(2, 2, 3), target, tensor([1.0, 0.0]))
    assert (loss.item(), errors[1].item()) == pytest.approx((math.log(3) / 2, math.log(3 / 2)))
