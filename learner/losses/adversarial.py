"""Telling demonstrated steps from the policy's."""

import torch
from torch import Tensor
from torch.nn import functional


def discrimination_loss(of_demonstrations: Tensor, of_policy: Tensor) -> Tensor:
    """The mean cross-entropy, for logits that are high for the expert."""
    return (functional.softplus(-of_demonstrations).mean() + functional.softplus(of_policy).mean()) / 2


def gradient_penalty(outputs: Tensor, inputs: Tensor) -> Tensor:
    """The mean squared length of the gradient (Mescheder et al., 2018), which keeps a reward smooth enough to climb."""
    (gradient,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
    return gradient.square().sum(dim=1).mean()
