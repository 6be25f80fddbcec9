"""The losses beside reinforcement learning's: SPR's prediction loss, and the discriminator's loss in imitation."""

import torch
from torch import Tensor
from torch.nn import functional


def l2_normalize(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors.float(), dim=-1, eps=1e-3)


def prediction_loss(predicted: Tensor, target: Tensor, valid: Tensor) -> Tensor:
    """2 - 2 cos, averaged over places and steps: [B]. Steps that are not valid add zero, and count in the divisor.

    predicted, target: [steps, B, places, features]. valid: [steps, B].
    """
    distance = (l2_normalize(predicted) - l2_normalize(target)).square().sum(dim=-1).mean(dim=-1)
    return (distance * valid).mean(dim=0)


def feature_std(vectors: Tensor) -> Tensor:
    """The root mean square distance of their directions from the mean one: 0 if all agree, at most 1. [B, ...]"""
    directions = l2_normalize(vectors.detach().flatten(1))
    return (directions - directions.mean(dim=0)).square().sum(dim=1).mean().sqrt()


def discrimination_loss(of_demonstrations: Tensor, of_policy: Tensor) -> Tensor:
    """The mean cross-entropy, for logits that are high for the expert."""
    return (functional.softplus(-of_demonstrations).mean() + functional.softplus(of_policy).mean()) / 2


def gradient_penalty(outputs: Tensor, inputs: Tensor) -> Tensor:
    """The mean squared length of the gradient (Mescheder et al., 2018), which keeps a reward smooth enough to climb."""
    (gradient,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
    return gradient.square().sum(dim=1).mean()
