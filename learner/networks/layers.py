"""Layers that can compute in low precision. A linear layer may hold a whole ensemble, computed as one product."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from volery.learner.backend.parameters import MixedPrecisionLayer

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def _uniform(members: int | None, shape: tuple[int, ...], inputs: int) -> nn.Parameter:
    """Returns a parameter that is initialised as in nn.Linear."""
    bound = 1 / math.sqrt(inputs)
    return nn.Parameter(torch.empty(shape if members is None else (members, *shape)).uniform_(-bound, bound))


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """x is [B, in]; for an ensemble also [members, B, in], and the result is then [members, B, out]."""
    if weight.dim() == 2:
        return functional.linear(x, weight, bias)
    return torch.baddbmm(bias.unsqueeze(1), x.expand(len(weight), -1, -1), weight.mT)


class HiddenLinear(MixedPrecisionLayer):
    """A linear layer, or an ensemble of `members` of them, that computes in the learner's precision."""

    def __init__(self, inputs: int, outputs: int, members: int | None = None) -> None:
        super().__init__()
        self.weight = _uniform(members, (outputs, inputs), inputs)
        self.bias = _uniform(members, (outputs,), inputs)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.operands()
        return _affine(x.to(weight.dtype), weight, bias)

    def first_outputs(self, x: Tensor, count: int) -> Tensor:
        weight, bias = self.operands()
        return _affine(x.to(weight.dtype), weight[:count], bias[:count])


class OutputLinear(nn.Module):
    """A linear layer that always computes in fp32: in bf16, a value of 1,000 could not show a reward of 1."""

    def __init__(self, inputs: int, outputs: int, members: int | None = None) -> None:
        super().__init__()
        self.weight = _uniform(members, (outputs, inputs), inputs)
        self.bias = _uniform(members, (outputs,), inputs)

    def forward(self, x: Tensor) -> Tensor:
        return _affine(x.float(), self.weight, self.bias)


class Conv(MixedPrecisionLayer):
    """A 2-D convolution that computes in the learner's precision."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int = 0) -> None:
        super().__init__()
        self.weight = _uniform(None, (outputs, inputs, kernel, kernel), inputs * kernel**2)
        self.bias = _uniform(None, (outputs,), inputs * kernel**2)
        self._stride, self._padding = stride, padding

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.operands()
        return functional.conv2d(x.to(weight.dtype), weight, bias, self._stride, self._padding)


class GroupNorm(nn.Module):
    """Group normalisation over groups of 16 channels, in the precision of its input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(channels))
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return functional.group_norm(x, len(self.gain) // 16, self.gain.to(x.dtype), self.shift.to(x.dtype))


class LayerNorm(nn.Module):
    """Layer normalisation in the precision of its input, with separate parameters for each member of an ensemble."""

    def __init__(self, width: int, members: int | None = None) -> None:
        super().__init__()
        shape = (width,) if members is None else (members, 1, width)
        self.gain = nn.Parameter(torch.ones(shape))
        self.shift = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(x.dtype), functional.layer_norm(x, x.shape[-1:]), self.gain.to(x.dtype))


def initialize_orthogonally(network: ModuleT) -> ModuleT:
    """Makes the weights orthogonal and the biases zero. Convolutions get the gain for a ReLU."""
    for layer in network.modules():
        if isinstance(layer, Conv | HiddenLinear | OutputLinear):
            for weight in layer.weight.data if layer.weight.dim() == 3 else [layer.weight.data]:
                nn.init.orthogonal_(weight, math.sqrt(2) if isinstance(layer, Conv) else 1)
            nn.init.zeros_(layer.bias)
    return network


class LSTM(nn.Module):
    """An LSTM cell whose state is one tensor, [B, 2 × units]: the output and then the cell state."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.units = units
        self.from_input, self.from_state = HiddenLinear(inputs, 4 * units), HiddenLinear(units, 4 * units)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """Returns the state after one step."""
        return self._step(self.from_input(x), state)

    def unroll(self, x: Tensor, stored: Tensor, follows: Tensor) -> Tensor:
        """Returns the state after each step of N sequences: [L, N, ...].

        Where a step does not follow the previous one, as at the start of an episode, it starts from the state that the
        actor stored.
        """
        states: list[Tensor] = []
        for gates, state, continues in zip(self.from_input(x), stored, follows[..., None], strict=True):
            states.append(self._step(gates, states[-1].where(continues, state) if states else state))
        return torch.stack(states)

    def _step(self, gates: Tensor, state: Tensor) -> Tensor:
        output, cell = state.chunk(2, dim=1)
        input_gate, forget_gate, output_gate, candidate = (gates + self.from_state(output)).float().chunk(4, dim=1)
        # A forget bias of 1 makes a new network remember.
        cell = (forget_gate + 1).sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return torch.cat([output_gate.sigmoid() * cell.tanh(), cell], dim=1)
