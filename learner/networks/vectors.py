"""The parts that turn observations other than images into features."""

import torch
from torch import Tensor, nn

from volery.common.spec import Field
from volery.learner.augment.fast import as_floats


class Normalizer(nn.Module):
    """Running mean and variance, merged a batch at a time (Chan et al., 1979) in float64."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))

    def observe(self, x: Tensor) -> None:
        variance, mean = torch.var_mean(x.double(), dim=0, correction=0)
        self.count.add_(len(x))
        share = len(x) / self.count
        delta = mean - self.mean
        self.variance.lerp_(variance, share).add_(delta.square() * share * (1 - share))
        self.mean.add_(delta * share)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * (self.variance + 1e-8).rsqrt()).clamp(-10, 10).float()


class OneHot(nn.Module):
    positions: Tensor
    values: Tensor

    def __init__(self, field: Field) -> None:
        super().__init__()
        self._size = field.size
        ranges = [torch.arange(int(low), int(high) + 1) for low, high in zip(field.low, field.high, strict=True)]
        positions = torch.cat([torch.full_like(values, position) for position, values in enumerate(ranges)])
        self.register_buffer("positions", positions, persistent=False)
        self.register_buffer("values", torch.cat(ranges), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """[B, stack × size]."""
        return (x.view(x.shape[0], -1, self._size)[..., self.positions] == self.values).flatten(1).float()


class Scaled(nn.Module):
    """Bytes are brought into [0, 1]; other numbers stay as they are."""

    def forward(self, x: Tensor) -> Tensor:
        return as_floats(x)
