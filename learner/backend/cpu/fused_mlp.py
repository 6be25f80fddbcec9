"""The fused MLP kernels, wrapped as one autograd node."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from volery.common.spec import Array
from volery.learner.backend.cpu import fused_kernels
from volery.learner.backend.cpu.product import COLUMNS, ROWS
from volery.learner.backend.parameters import FusableMLP
from volery.learner.backend.tape import call_and_record

_MAX_FP32_WIDTH = 256  # in a wider MLP the products are nearly all of the work, and torch's use several threads
_NO_WEIGHTS, _NO_ROWS = np.empty((0, 0, 0), np.float32), np.empty((0, 0), np.float32)


class FusedMLP:
    """Runs an MLP with the fused kernels.

    It reads the master weights in place, so it must be built after they have moved into their flat buffer.
    """

    def __init__(self, module: FusableMLP, dtype: torch.dtype) -> None:
        self.needs_weight_grads = False
        """True while gradients are computed for this network's own optimiser. Autograd does not tell a custom node."""
        affine, norms = module.weights_and_biases(), module.gains_and_shifts()
        self.parameters = [*affine, *norms]
        self.is_ensemble = affine[0].dim() == 3
        self.members, self.depth = len(affine[0]) if self.is_ensemble else 1, len(affine) // 2 - 1
        self.precision = np.empty(0, np.uint32 if dtype == torch.bfloat16 else np.float32)
        self.layers = self.as_layers([parameter.detach().numpy() for parameter in self.parameters])
        rows = (_NO_ROWS,) * (self.depth + 1)
        self.no_layers = fused_kernels.MLPWeights((_NO_WEIGHTS,) * len(rows), rows, rows[1:], rows[1:])

    @staticmethod
    def fits(module: FusableMLP, dtype: torch.dtype) -> bool:
        width = module.weights_and_biases()[0].shape[-2]
        return module.is_relu and width % COLUMNS == 0 and (dtype == torch.bfloat16 or width <= _MAX_FP32_WIDTH)

    def as_layers(self, arrays: Sequence[Array]) -> fused_kernels.MLPWeights:
        """Returns views, in the kernels' layout, of arrays that are shaped like the parameters."""
        count = 2 * self.depth + 2
        weights = tuple(array if self.is_ensemble else array[None] for array in arrays[:count:2])
        biases = tuple(array.reshape(self.members, -1) for array in arrays[1:count:2])
        norms = tuple(array.reshape(self.members, -1) for array in arrays[count:]) or (_NO_ROWS,) * (2 * self.depth)
        return fused_kernels.MLPWeights(weights, biases, norms[::2], norms[1::2])

    def __call__(self, x: Tensor) -> Tensor:
        if extra := -len(x) % ROWS:
            return self(torch.nn.functional.pad(x, (0, 0, 0, extra)))[..., :-extra, :]
        if not torch.is_grad_enabled():
            return self.forward(x.detach().contiguous().numpy())[0]
        output: Tensor = _FusedMLPFunction.apply(self, x, *self.parameters)  # type: ignore[no-untyped-call]
        return output

    def forward(self, x: Array) -> tuple[Tensor, fused_kernels.SavedActivations]:
        shape = self.members, self.depth, len(x), self.layers.biases[0].shape[1]
        normalised = shape if self.layers.gains[0].size else (*shape[:2], 0, 0)
        saved = fused_kernels.SavedActivations(
            *(torch.empty(each).numpy() for each in (shape, normalised, normalised[:3]))
        )
        output = torch.empty(self.members, len(x), self.layers.biases[-1].shape[1])
        call_and_record(fused_kernels.forward, x, self.layers, saved, output.numpy(), self.precision)
        return output if self.is_ensemble else output[0], saved


class _FusedMLPFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: FusedMLP, x: Tensor, *_: Tensor) -> Tensor:
        ctx.network, ctx.x = network, x.detach().contiguous().numpy()
        output, ctx.saved = network.forward(ctx.x)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        network: FusedMLP = ctx.network
        grad_output = gradient.contiguous().numpy().reshape(network.members, len(ctx.x), -1)
        grad_x = torch.zeros(ctx.x.shape if ctx.needs_input_grad[1] else (0, 0))
        grads = [torch.empty(each.shape) for each in network.parameters] if network.needs_weight_grads else []
        grad_layers = network.as_layers([each.numpy() for each in grads]) if grads else network.no_layers
        arguments = grad_output, ctx.x, network.layers, ctx.saved, grad_x.numpy(), grad_layers, network.precision
        call_and_record(fused_kernels.backward, *arguments)
        return None, grad_x if len(grad_x) else None, *(grads or (None for _ in network.parameters))
