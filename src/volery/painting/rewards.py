"""The differentiable rewards that the painter learns from: the fall in squared error, or a WGAN-GP's score."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from volery import Backend
from volery.painting.env import MIN_FIRST_ERROR
from volery.painting.networks import Discriminator

_PENALTY_WEIGHT, _LEARNING_RATE, _BETAS = 10.0, 3e-4, (0.5, 0.999)


class L2Reward(nn.Module):
    """The environment's own reward."""

    def forward(self, target: Tensor, before: Tensor, after: Tensor) -> Tensor:
        first, old, new = (x.square().mean(dim=(1, 2, 3)) for x in (target, before - target, after - target))
        return (old - new) / first.clamp(min=MIN_FIRST_ERROR)


class WganReward(nn.Module):
    """The rise in a discriminator's score. It comes from a slow copy, so that the critic's targets move slowly too."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self.discriminator = backend.place(Discriminator())
        self.slow_copy = backend.target(self.discriminator)
        self.optimizer = backend.optimizer(self.discriminator, _LEARNING_RATE, betas=_BETAS)

    def forward(self, target: Tensor, before: Tensor, after: Tensor) -> Tensor:
        gain: Tensor = self.slow_copy(torch.cat([target, after], 1)) - self.slow_copy(torch.cat([target, before], 1))
        return gain

    def update(self, target: Tensor, canvas: Tensor, tau: float) -> dict[str, Tensor]:
        """A real pair is the target beside itself."""
        real, fake = torch.cat([target, target], 1), torch.cat([target, canvas], 1)
        mix = torch.rand(len(real), device=real.device)
        loss, distance, penalty = wgan_gp_loss(self.discriminator, real, fake, mix)
        self.optimizer.minimize(loss)
        self.slow_copy.follow(tau)
        return {"wasserstein_distance": distance.detach(), "gradient_penalty": penalty.detach()}


def wgan_gp_loss(
    score: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor, mix: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the loss of Gulrajani et al. (2017), its estimate of the distance, and its unweighted gradient penalty.

    The penalty is taken at the fraction `mix`, [B], of the way from each fake to its real sample.
    """
    between = torch.lerp(fake, real, mix.view(-1, *[1] * (real.dim() - 1))).detach().requires_grad_()
    (slope,) = torch.autograd.grad(score(between).sum(), between, create_graph=True)
    penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
    distance = score(real).mean() - score(fake).mean()
    return _PENALTY_WEIGHT * penalty - distance, distance, penalty
