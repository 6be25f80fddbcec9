"""Auxiliary losses: SPR's prediction loss, and the discriminator's loss in imitation."""

import torch
from torch import Tensor
from torch.nn import functional


def l2_normalize(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors.float(), dim=-1, eps=1e-3)


def prediction_loss(predicted: Tensor, target: Tensor, valid: Tensor) -> Tensor:
    """Returns 2 - 2 cos, averaged over spatial positions and steps: [B].

    predicted, target: [steps, B, positions, features]. valid: [steps, B]. Invalid steps add zero, but still count in
    the divisor.
    """
    distance = (l2_normalize(predicted) - l2_normalize(target)).square().sum(dim=-1).mean(dim=-1)
    return (distance * valid).mean(dim=0)


def feature_std(vectors: Tensor) -> Tensor:
    """Returns the root mean square distance of the normalised vectors, [B, ...], from their mean.

    It is 0 if all point the same way, and at most 1.
    """
    directions = l2_normalize(vectors.detach().flatten(1))
    return (directions - directions.mean(dim=0)).square().sum(dim=1).mean().sqrt()


def discriminator_loss(demo_logits: Tensor, policy_logits: Tensor) -> Tensor:
    """Returns the mean cross-entropy, where a high logit means a demonstrated step."""
    return (functional.softplus(-demo_logits).mean() + functional.softplus(policy_logits).mean()) / 2


def gradient_penalty(outputs: Tensor, inputs: Tensor) -> Tensor:
    """Returns the gradient's mean squared norm (Mescheder et al., 2018). Penalising it keeps a learned reward
    smooth."""
    (gradient,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
    return gradient.square().sum(dim=1).mean()
