"""Temporal-difference targets and losses."""

from typing import Literal

import torch
from torch import Tensor

LossKind = Literal["squared", "huber"]


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """All [B]. Termination and the number of steps are already in `discount`."""
    return reward.addcmul(discount, next_value)


def penalty(error: Tensor, kind: LossKind) -> Tensor:
    """Huber is scaled to equal the square within ±1."""
    return error.square() if kind == "squared" else torch.where(error.abs() <= 1, error.square(), 2 * error.abs() - 1)


def td_loss(error: Tensor, weight: Tensor, kind: LossKind) -> Tensor:
    """The weighted mean over errors [critics, B]."""
    return (weight * penalty(error, kind)).mean()


def smoothed_action(action: Tensor, noise: Tensor, std: float | Tensor, clip: float) -> Tensor:
    """TD3's target policy smoothing (its equation 14), for actions in [-1, 1] and standard normal noise."""
    return (action + (std * noise).clamp(-clip, clip)).clamp(-1, 1)
