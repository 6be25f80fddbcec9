"""Temporal-difference targets and losses, for values that are one number or a distribution over atoms."""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor, nn

LossKind = Literal["squared", "huber"]

_MIN_SUPPORT_LIMIT = 1e-20  # the half-width of an adaptive support until the first reward
_SUPPORT_SHRINK_RATE = 1e-4
_MAX_DENSE_PROJECTION = 1 << 20  # in numbers


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """Returns the TD target. All are [B], and `discount` already accounts for termination and the number of steps."""
    return reward.addcmul(discount, next_value)


def elementwise_loss(error: Tensor, loss_kind: LossKind) -> Tensor:
    """Returns the squared error, or the Huber loss scaled to equal it within ±1."""
    return (
        error.square() if loss_kind == "squared" else torch.where(error.abs() <= 1, error.square(), 2 * error.abs() - 1)
    )


def td_loss(error: Tensor, weight: Tensor, loss_kind: LossKind) -> Tensor:
    """Returns the weighted mean loss of the errors, [critics, B]."""
    return (weight * elementwise_loss(error, loss_kind)).mean()


def smoothed_action(action: Tensor, noise: Tensor, std: float | Tensor, clip: float) -> Tensor:
    """TD3's target policy smoothing (its equation 14), for actions in [-1, 1] and standard normal noise."""
    return (action + (std * noise).clamp(-clip, clip)).clamp(-1, 1)


def project(support: Tensor, probabilities: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
    """Applies one Bellman step to the atoms, [N], and splits each one's mass between its two neighbours: [B, N].

    Equation 7 of Bellemare et al., 2017. A small batch takes a product, as a scatter on a GPU is not deterministic.
    """
    target_atoms = td_target(reward[:, None], discount[:, None], support).clamp(support[0], support[-1])
    spacing = (support[-1] - support[0]) / (len(support) - 1)
    if probabilities.numel() * len(support) > _MAX_DENSE_PROJECTION:
        position = (target_atoms - support[0]) / spacing
        below = position.nan_to_num().floor().clamp(0, len(support) - 2)  # a NaN stays in the result
        above_mass = probabilities * (position - below)
        projected = torch.zeros_like(probabilities).scatter_add_(1, below.long(), probabilities - above_mass)
        return projected.scatter_add_(1, below.long() + 1, above_mass)
    fractions = (1 - (target_atoms[:, :, None] - support).abs() / spacing).clamp(min=0)  # [B, from, to]
    return (probabilities[:, :, None] * fractions).sum(dim=1)


def select_action(outputs: Tensor, action: Tensor) -> Tensor:
    """Selects one action's outputs from [B, actions, atoms] by the indices [B], and returns [B, atoms]."""
    return outputs.take_along_dim(action[:, None, None], dim=1).squeeze(1)


class ValueDistribution(nn.Module, ABC):
    """Interprets a Q-network's outputs, whose last axis has `atoms` numbers, as values, targets and losses."""

    atoms: int

    @abstractmethod
    def mean(self, outputs: Tensor) -> Tensor:
        """Returns the expected values, without the last axis."""

    @abstractmethod
    def bellman_target(self, next_q: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """Returns the Bellman target, from the outputs [B, atoms] for the next action."""

    @abstractmethod
    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each sample's loss, and the error that its priority is computed from: both [B]."""

    def best(self, outputs: Tensor, allowed: Tensor | None) -> Tensor:
        """Returns the index of the best action, [B], among those that the mask [B, actions] allows."""
        values = self.mean(outputs)
        return (values if allowed is None else values.where(allowed, -torch.inf)).argmax(dim=1)

    def target(
        self, next_q: Tensor, selector_q: Tensor, reward: Tensor, discount: Tensor, allowed: Tensor | None = None
    ) -> Tensor:
        """Returns the target for the best action in `selector_q`, as valued by `next_q`. Both are [B, actions,
        atoms]."""
        return self.bellman_target(select_action(next_q, self.best(selector_q, allowed)), reward, discount)


class ScalarQValue(ValueDistribution):
    """The usual Q-value: one number for each action."""

    def __init__(self, loss_kind: LossKind) -> None:
        super().__init__()
        self.atoms, self._loss_kind = 1, loss_kind

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def bellman_target(self, next_q: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        return td_target(reward, discount, self.mean(next_q))

    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        error = self.mean(outputs) - target
        return elementwise_loss(error, self._loss_kind), error.detach().abs()


class CategoricalQValue(ValueDistribution):
    """C51's distribution of returns. The outputs are logits, and the error is the KL divergence from the target."""

    support: Tensor

    def __init__(self, atoms: int, bounds: tuple[float, float] | None) -> None:
        """Without `bounds`, the support is symmetric around 0 and adapts to the targets."""
        super().__init__()
        self.atoms, self.follows_targets = atoms, bounds is None
        self.register_buffer("support", torch.linspace(*bounds or (-_MIN_SUPPORT_LIMIT, _MIN_SUPPORT_LIMIT), atoms))

    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(dim=-1) * self.support).sum(dim=-1)

    def bellman_target(self, next_q: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        probabilities = next_q.softmax(dim=-1)
        if self.follows_targets:
            self._adapt_support(probabilities, td_target(reward[:, None], discount[:, None], self.support))
        return project(self.support, probabilities, reward, discount)

    def loss(self, outputs: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        cross_entropy = -(target * outputs.log_softmax(dim=-1)).sum(dim=-1)
        return cross_entropy, (cross_entropy.detach() + target.xlogy(target).sum(dim=-1)).clamp(min=0)

    def _adapt_support(self, probabilities: Tensor, target_atoms: Tensor) -> None:
        """Widens the support by the most value that clipping would cut off a target, and otherwise shrinks it slowly.

        Stretching it around 0 does not change the order of the actions.
        """
        limit = self.support[-1]
        clipped_value = (probabilities * (target_atoms.abs() - limit).clamp(min=0)).sum(dim=1).amax()
        limit = ((1 - _SUPPORT_SHRINK_RATE) * limit + clipped_value).clamp(min=_MIN_SUPPORT_LIMIT)
        self.support.copy_(limit * torch.linspace(-1, 1, self.atoms, device=limit.device))


class CriticValues(nn.Module):
    """The targets and the loss of an ensemble of critics whose outputs are values, [critics, B]."""

    atoms = 1

    def __init__(self, loss_kind: LossKind) -> None:
        super().__init__()
        self._loss_kind = loss_kind

    def mean(self, outputs: Tensor) -> Tensor:
        """Returns the expected values: [critics, B]."""
        return outputs

    def target(self, next_outputs: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """Returns the Bellman target, from the critic that expects least for each sample."""
        return td_target(reward, discount, next_outputs.amin(0))

    def loss(self, outputs: Tensor, target: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss, and the error that each sample's priority is computed from."""
        error = outputs - target
        return td_loss(error, weight, self._loss_kind), error.detach().abs().mean(0)


class CriticDistributions(CriticValues):
    """The same for distributional critics, whose outputs are logits: [critics, B, atoms]. The support adapts."""

    def __init__(self, atoms: int) -> None:
        super().__init__("squared")
        self.atoms, self.returns = atoms, CategoricalQValue(atoms, None)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=-1) @ self.returns.support

    def target(self, next_outputs: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        lowest = select_action(next_outputs.transpose(0, 1), self.mean(next_outputs).argmin(0))
        return self.returns.bellman_target(lowest, reward, discount)

    def loss(self, outputs: Tensor, target: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        cross_entropy, divergence = self.returns.loss(outputs, target)
        return (weight * cross_entropy).mean(), divergence.mean(0)
