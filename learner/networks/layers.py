"""Layers that can compute in low precision. Dense ones hold a whole ensemble, which is then one product."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from volery.learner.backend.mixed import MixedLayer

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def _uniform(members: int | None, shape: tuple[int, ...], inputs: int) -> nn.Parameter:
    """Initialised like nn.Linear."""
    bound = 1 / math.sqrt(inputs)
    return nn.Parameter(torch.empty(shape if members is None else (members, *shape)).uniform_(-bound, bound))


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """x is [B, in]; for an ensemble also [members, B, in], and the result is then [members, B, out]."""
    if weight.dim() == 2:
        return functional.linear(x, weight, bias)
    return torch.baddbmm(bias.unsqueeze(1), x.expand(len(weight), -1, -1), weight.mT)


class Hidden(MixedLayer):
    def __init__(self, inputs: int, outputs: int, members: int | None = None) -> None:
        super().__init__()
        self.weight = _uniform(members, (outputs, inputs), inputs)
        self.bias = _uniform(members, (outputs,), inputs)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.operands()
        return _affine(x.to(weight.dtype), weight, bias)


class Output(nn.Module):
    """Always in fp32: with bf16's three digits, a value of 1,000 could not tell a reward of 1 from none."""

    def __init__(self, inputs: int, outputs: int, members: int | None = None) -> None:
        super().__init__()
        self.weight = _uniform(members, (outputs, inputs), inputs)
        self.bias = _uniform(members, (outputs,), inputs)

    def forward(self, x: Tensor) -> Tensor:
        return _affine(x.float(), self.weight, self.bias)


class Conv(MixedLayer):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int = 0) -> None:
        super().__init__()
        self.weight = _uniform(None, (outputs, inputs, kernel, kernel), inputs * kernel**2)
        self.bias = _uniform(None, (outputs,), inputs * kernel**2)
        self._stride, self._padding = stride, padding

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.operands()
        return functional.conv2d(x.to(weight.dtype), weight, bias, self._stride, self._padding)


class GroupNorm(nn.Module):
    """Over groups of 16 channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels))
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return functional.group_norm(x, len(self.gain) // 16, self.gain.to(x.dtype), self.shift.to(x.dtype))


class LayerNorm(nn.Module):
    def __init__(self, width: int, members: int | None = None) -> None:
        super().__init__()
        shape = (width,) if members is None else (members, 1, width)
        self.gain = nn.Parameter(torch.ones(shape))
        self.shift = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(x.dtype), functional.layer_norm(x, x.shape[-1:]), self.gain.to(x.dtype))


def initialize_orthogonally(network: ModuleT) -> ModuleT:
    """With zero biases, and the gain for a ReLU on convolutions."""
    for layer in network.modules():
        if isinstance(layer, Conv | Hidden | Output):
            for weight in layer.weight.data if layer.weight.dim() == 3 else [layer.weight.data]:
                nn.init.orthogonal_(weight, math.sqrt(2) if isinstance(layer, Conv) else 1)
            nn.init.zeros_(layer.bias)
    return network
