"""SPR's loss, and the measure of whether its features have collapsed."""

from torch import Tensor
from torch.nn import functional


def unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors.float(), dim=-1, eps=1e-3)


def prediction_loss(predicted: Tensor, target: Tensor, valid: Tensor) -> Tensor:
    """2 - 2 cos, averaged over places and steps: [B]. Steps that are not valid add zero, and count in the divisor.

    predicted, target: [steps, B, places, features]. valid: [steps, B].
    """
    distance = (unit(predicted) - unit(target)).square().sum(dim=-1).mean(dim=-1)
    return (distance * valid).mean(dim=0)


def spread(vectors: Tensor) -> Tensor:
    """The root mean square distance of their directions from the mean one: 0 if all agree, at most 1. [B, ...]"""
    directions = unit(vectors.detach().flatten(1))
    return (directions - directions.mean(dim=0)).square().sum(dim=1).mean().sqrt()
