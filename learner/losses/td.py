"""Temporal-difference targets and losses, for values that are one number or a distribution over atoms."""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor, nn

LossKind = Literal["squared", "huber"]


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """All [B]. Termination and the number of steps are already in `discount`."""
    return reward.addcmul(discount, next_value)


def elementwise_loss(error: Tensor, kind: LossKind) -> Tensor:
    """Huber is scaled to equal the square within ±1."""
    return error.square() if kind == "squared" else torch.where(error.abs() <= 1, error.square(), 2 * error.abs() - 1)


def td_loss(error: Tensor, weight: Tensor, kind: LossKind) -> Tensor:
    """The weighted mean over errors [critics, B]."""
    return (weight * elementwise_loss(error, kind)).mean()


def smoothed_action(action: Tensor, noise: Tensor, std: float | Tensor, clip: float) -> Tensor:
    """TD3's target policy smoothing (its equation 14), for actions in [-1, 1] and standard normal noise."""
    return (action + (std * noise).clamp(-clip, clip)).clamp(-1, 1)


_NARROWEST = 1e-20  # the range until there is a reward
_SHRINK = 1e-4


def project(support: Tensor, probabilities: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
    """Move the atoms, [N], by one Bellman step, and share each one's mass between its two neighbours: [B, N].

    Equation 7 of Bellemare et al., 2017. It is written as a product, as a scatter on a GPU adds in no fixed order.
    """
    moved = td_target(reward[:, None], discount[:, None], support).clamp(support[0], support[-1])
    spacing = (support[-1] - support[0]) / (len(support) - 1)
    shares = (1 - (moved[:, :, None] - support).abs() / spacing).clamp(min=0)  # [B, from, to]
    return (probabilities[:, :, None] * shares).sum(dim=1)


def select_action(outputs: Tensor, action: Tensor) -> Tensor:
    """[B, actions, atoms] and indices [B], to [B, atoms]."""
    return outputs.take_along_dim(action[:, None, None], dim=1).squeeze(1)


class ValueDistribution(nn.Module, ABC):
    """Reads a Q-network's outputs, whose last axis has `atoms` numbers."""

    atoms: int

    @abstractmethod
    def mean(self, outputs: Tensor) -> Tensor:
        """Drops the last axis."""

    @abstractmethod
    def step_back(self, later: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """The target, from the outputs [B, atoms] for the later action."""

    @abstractmethod
    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's loss, and the error that its priority is made from: both [B]."""

    def best(self, outputs: Tensor, allowed: Tensor | None) -> Tensor:
        """The index of the best action, [B], among those in the mask [B, actions]."""
        values = self.mean(outputs)
        return (values if allowed is None else values.where(allowed, -torch.inf)).argmax(dim=1)

    def target(
        self, later: Tensor, choosing: Tensor, reward: Tensor, discount: Tensor, allowed: Tensor | None = None
    ) -> Tensor:
        """By the action that is best in `choosing`, as valued in `later`: both [B, actions, atoms]."""
        return self.step_back(select_action(later, self.best(choosing, allowed)), reward, discount)


class ScalarValue(ValueDistribution):
    def __init__(self, kind: LossKind) -> None:
        super().__init__()
        self.atoms, self._kind = 1, kind

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def step_back(self, later: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        return td_target(reward, discount, self.mean(later))

    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        error = self.mean(outputs) - target
        return elementwise_loss(error, self._kind), error.detach().abs()


class CategoricalValue(ValueDistribution):
    """C51. The outputs are logits, and the error is the divergence of the prediction from the target."""

    support: Tensor

    def __init__(self, atoms: int, bounds: tuple[float, float] | None) -> None:
        """Without `bounds`, the support lies evenly around 0 and follows the targets."""
        super().__init__()
        self.atoms, self.follows_targets = atoms, bounds is None
        self.register_buffer("support", torch.linspace(*bounds or (-_NARROWEST, _NARROWEST), atoms))

    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(dim=-1) * self.support).sum(dim=-1)

    def step_back(self, later: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        probabilities = later.softmax(dim=-1)
        if self.follows_targets:
            self._follow(probabilities, td_target(reward[:, None], discount[:, None], self.support))
        return project(self.support, probabilities, reward, discount)

    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        cross_entropy = -(target * outputs.log_softmax(dim=-1)).sum(dim=-1)
        return cross_entropy, (cross_entropy.detach() + target.xlogy(target).sum(dim=-1)).clamp(min=0)

    def _follow(self, probabilities: Tensor, moved: Tensor) -> None:
        """Widen the support by the most value that its ends would cut off a target, and otherwise let it shrink slowly.

        Stretching it around 0 leaves the order of the actions as it is.
        """
        limit = self.support[-1]
        lost = (probabilities * (moved.abs() - limit).clamp(min=0)).sum(dim=1).amax()
        limit = ((1 - _SHRINK) * limit + lost).clamp(min=_NARROWEST)
        self.support.copy_(limit * torch.linspace(-1, 1, self.atoms, device=limit.device))
