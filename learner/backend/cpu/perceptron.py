"""The kernels as one autograd node."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from volery.learner.backend.cpu import kernels
from volery.learner.backend.cpu.product import COLUMNS, ROWS
from volery.learner.backend.mixed import Perceptron

_NO_WEIGHTS, _NO_ROWS = np.empty((0, 0, 0), np.float32), np.empty((0, 0), np.float32)


class FusedPerceptron:
    """Reads the master weights where they lie, so it must be made after they have moved into their flat buffer."""

    def __init__(self, module: Perceptron) -> None:
        self.learning = False
        """Set while this network's own optimiser differentiates: autograd does not tell a custom node that."""
        self.parameters = module.weights_and_biases()
        self.is_ensemble = self.parameters[0].dim() == 3
        arrays = [p.detach().numpy() if self.is_ensemble else p.detach().numpy()[None] for p in self.parameters]
        self.weights, self.biases = tuple(arrays[::2]), tuple(arrays[1::2])

    @staticmethod
    def fits(module: Perceptron) -> bool:
        return module.is_plain_relu and module.weights_and_biases()[0].shape[-2] % COLUMNS == 0

    def __call__(self, x: Tensor) -> Tensor:
        if extra := -len(x) % ROWS:
            return self(torch.nn.functional.pad(x, (0, 0, 0, extra)))[..., :-extra, :]
        output: Tensor = _Node.apply(self, x, *self.parameters)  # type: ignore[no-untyped-call]
        return output


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: FusedPerceptron, x: Tensor, *_: Tensor) -> Tensor:
        members, width = network.biases[0].shape
        ctx.network, ctx.x = network, np.ascontiguousarray(x.detach().numpy())
        ctx.hidden = torch.empty(members, len(network.weights) - 1, len(ctx.x), width).numpy()  # torch aligns it
        output = np.empty((members, len(ctx.x), network.biases[-1].shape[1]), np.float32)
        kernels.forward(ctx.x, network.weights, network.biases, ctx.hidden, output)
        return torch.from_numpy(output if network.is_ensemble else output[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        network: FusedPerceptron = ctx.network
        of_output = np.ascontiguousarray(gradient.numpy()).reshape(len(ctx.hidden), len(ctx.x), -1)
        of_x = np.zeros_like(ctx.x) if ctx.needs_input_grad[1] else _NO_ROWS
        of_weights = tuple(np.empty_like(array) if network.learning else _NO_WEIGHTS for array in network.weights)
        of_biases = tuple(np.empty_like(array) if network.learning else _NO_ROWS for array in network.biases)
        kernels.backward(of_output, ctx.x, network.weights, ctx.hidden, of_x, of_weights, of_biases)
        found = [of_x, *(array for layer in zip(of_weights, of_biases, strict=True) for array in layer)]
        found[1:] = found[1:] if network.is_ensemble or not network.learning else [array[0] for array in found[1:]]
        return None, *(torch.from_numpy(array) if array.size else None for array in found)
