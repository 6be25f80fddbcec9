"""The losses of offline RL, which keep a policy near the actions in its data."""

import torch
from torch import Tensor


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """IQL's equation 5, for each sample. `error` is Q - V, and where it is positive it has the weight `expectile`."""
    return (expectile - (error < 0).float()).abs() * error.square()


def advantage_weights(advantage: Tensor, beta: float, limit: float) -> Tensor:
    """The weights of advantage-weighted regression: IQL's equation 7."""
    return (beta * advantage).exp().clamp(max=limit)


def cloning_regularized_loss(value: Tensor, action: Tensor, data_action: Tensor, alpha: float) -> Tensor:
    """The negative of TD3+BC's equation 5. `value` is [B], and the actions are [B, actions] in [-1, 1]."""
    weight = alpha / value.detach().abs().mean().clamp(min=torch.finfo(value.dtype).eps)
    return (action - data_action).square().mean() - weight * value.mean()
