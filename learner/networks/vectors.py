"""The parts that turn observations other than images into features."""

import torch
from torch import Tensor, nn

from volery.common.spec import Field
from volery.learner.augment.fast import as_floats

_WIDE = torch.float64, torch.int64, torch.int32, torch.uint64, torch.uint32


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
    """Bytes are brought into [0, 1]. Other numbers stay as they are: in float64, if float32 might round them."""

    def forward(self, x: Tensor) -> Tensor:
        return as_floats(x, torch.float64 if x.dtype in _WIDE else torch.float32)
