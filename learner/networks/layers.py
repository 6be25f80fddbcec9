"""Dense layers that hold a whole ensemble, so that its members are computed in one product."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from volery.learner.backend.mixed import MixedLayer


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


class LayerNorm(nn.Module):
    def __init__(self, width: int, members: int | None = None) -> None:
        super().__init__()
        shape = (width,) if members is None else (members, 1, width)
        self.gain = nn.Parameter(torch.ones(shape))
        self.shift = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(x.dtype), functional.layer_norm(x, x.shape[-1:]), self.gain.to(x.dtype))
