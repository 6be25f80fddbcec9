"""A slowly following copy of a network."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from volery.learner.backend.flat import FlatParameters


class Target(nn.Module):
    def __init__(self, source: nn.Module, dtype: torch.dtype, fuse: bool) -> None:
        super().__init__()
        self.network = copy.deepcopy(source).requires_grad_(False)
        self.flat = FlatParameters(self.network, dtype, fuse)
        self._pairs: tuple[list[Tensor], list[Tensor]] = list(self.network.parameters()), list(source.parameters())
        self._buffer_pairs = list(zip(self.network.buffers(), source.buffers(), strict=True))

    def forward(self, *inputs: Any) -> Any:
        return self.network(*inputs)

    @torch.no_grad()
    def follow(self, tau: float) -> None:
        """Move the share `tau` of the way to the source. In fp32: bf16 would round so small a move away."""
        torch._foreach_lerp_(*self._pairs, tau)
        self.flat.refresh()
        for own, source in self._buffer_pairs:
            own.copy_(source)
