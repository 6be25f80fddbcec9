"""A slowly following copy of a network."""

import copy

import torch
from torch import Tensor, nn

from volery.learner.backend.flat import FlatParameters


class Target(nn.Module):
    def __init__(self, source: nn.Module, source_flat: FlatParameters, dtype: torch.dtype, fuse: bool) -> None:
        super().__init__()
        self.network = copy.deepcopy(source).requires_grad_(False)
        self.flat = FlatParameters(self.network, dtype, fuse)
        self._source_master = source_flat.master
        self._buffer_pairs = list(zip(self.network.buffers(), source.buffers(), strict=True))

    def forward(self, *inputs: Tensor) -> Tensor:
        output: Tensor = self.network(*inputs)
        return output

    def follow(self, tau: float) -> None:
        """Move the share `tau` of the way to the source. In fp32: bf16 would round so small a move away."""
        self.flat.master.lerp_(self._source_master, tau)
        self.flat.refresh()
        for own, source in self._buffer_pairs:
            own.copy_(source)
