"""The fused MLP kernels, wrapped as one autograd node.

A pass is split into parts, one for each member of an ensemble and block of rows, which the learner's threads share.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from volery.common.spec import Array
from volery.learner.backend.cpu import fused_kernels
from volery.learner.backend.cpu.product import COLUMNS, ROWS
from volery.learner.backend.cpu.threads import Kernel, run_together
from volery.learner.backend.parameters import FusableMLP
from volery.learner.backend.tape import call_and_record

_MAX_FP32_WIDTH = 256  # in a wider MLP the products are nearly all of the work, and torch's are as fast
_MAX_BLOCK_ROWS = 512  # so that a block's activations stay in the cache
_MIN_SHARED_WORK = 4e6  # in rows × weights: waking a thread costs more than a smaller part takes
_NO_WEIGHTS, _NO_ROW = np.empty((0, 0), np.float32), np.empty(0, np.float32)


class _Part(NamedTuple):
    member: int
    block: int
    rows: slice
    saved: fused_kernels.SavedActivations


class FusedMLP:
    """Runs an MLP with the fused kernels.

    It reads the master weights in place, so it must be built after they have moved into their flat buffer.
    """

    def __init__(self, module: FusableMLP, dtype: torch.dtype) -> None:
        self.needs_weight_grads = False
        """True while gradients are computed for this network's own optimiser. Autograd does not tell a custom node."""
        affine, norms = module.weights_and_biases(), module.gains_and_shifts()
        self.parameters = [*affine, *norms]
        self._is_ensemble = affine[0].dim() == 3
        self._members, self._depth = len(affine[0]) if self._is_ensemble else 1, len(affine) // 2 - 1
        self._activation = fused_kernels.ACTIVATIONS.index(module.activation_name)
        self._precision = np.empty(0, np.uint32 if dtype == torch.bfloat16 else np.float32)
        self._threads = torch.get_num_threads()
        arrays = [parameter.detach().numpy() for parameter in self.parameters]
        self._layers = [self._as_layers(arrays, member) for member in range(self._members)]
        rows = (_NO_ROW,) * (self._depth + 1)
        self._no_layers = fused_kernels.MLPWeights((_NO_WEIGHTS,) * len(rows), rows, rows[1:], rows[1:])

    @staticmethod
    def fits(module: FusableMLP, dtype: torch.dtype) -> bool:
        width = module.weights_and_biases()[0].shape[-2]
        activations = fused_kernels.ACTIVATIONS[: 1 if module.gains_and_shifts() else None]
        is_narrow = dtype == torch.bfloat16 or width <= _MAX_FP32_WIDTH
        return module.activation_name in activations and width % COLUMNS == 0 and is_narrow

    def __call__(self, x: Tensor) -> Tensor:
        if extra := -len(x) % ROWS:
            return self(torch.nn.functional.pad(x, (0, 0, 0, extra)))[..., :-extra, :]
        if not torch.is_grad_enabled():
            return self.forward(x.detach().contiguous().numpy())[0]
        output: Tensor = _FusedMLPFunction.apply(self, x, *self.parameters)  # type: ignore[no-untyped-call]
        return output

    def forward(self, x: Array) -> tuple[Tensor, list[_Part]]:
        output, parts = torch.empty(self._members, len(x), len(self._layers[0].biases[-1])), self._parts(len(x))
        outputs, activation = output.numpy(), self._activation
        self._run(
            len(x),
            [
                partial(
                    fused_kernels.forward,
                    x[rows],
                    self._layers[member],
                    activation,
                    saved,
                    outputs[member, rows],
                    self._precision,
                )
                for member, _, rows, saved in parts
            ],
        )
        return output if self._is_ensemble else output[0], parts

    def backward(self, gradient: Tensor, x: Array, parts: list[_Part], needs_grad_x: bool) -> list[Tensor | None]:
        """Returns the gradients of the input and of each parameter, summed over the parts."""
        grad_output = gradient.contiguous().numpy().reshape(self._members, len(x), -1)
        grad_x = torch.empty(self._members, *(x.shape if needs_grad_x else (0, 0)))
        blocks = parts[-1].block + 1
        grads = [torch.empty(blocks, *each.shape) for each in self.parameters] if self.needs_weight_grads else []
        arrays, calls = [each.numpy() for each in grads], []
        for member, block, rows, saved in parts:
            grad_layers = self._as_layers([each[block] for each in arrays], member) if grads else self._no_layers
            inputs = grad_output[member, rows], x[rows], self._layers[member], self._activation, saved
            calls.append(
                partial(fused_kernels.backward, *inputs, grad_x.numpy()[member, rows], grad_layers, self._precision)
            )
        self._run(len(x), calls)
        summed: list[Tensor | None] = [_summed(each) for each in grads] or [None] * len(self.parameters)
        return [_summed(grad_x) if needs_grad_x else None, *summed]

    def _threads_for(self, rows: int) -> int:
        work = rows * self._members * sum(weight.size for weight in self._layers[0].weights)
        return max(1, min(self._threads, int(work / _MIN_SHARED_WORK)))

    def _parts(self, count: int) -> list[_Part]:
        blocks = max(-(-self._threads_for(count) // self._members), -(-count // _MAX_BLOCK_ROWS))
        size, width, parts = -(-count // (blocks * ROWS)) * ROWS, len(self._layers[0].biases[0]), []
        for block, start in enumerate(range(0, count, size)):
            shape = self._depth, min(size, count - start), width
            normalised = shape if self._layers[0].gains[0].size else (self._depth, 0, 0)
            for member in range(self._members):
                saved = (torch.empty(each).numpy() for each in (shape, normalised, normalised[:2]))
                parts.append(_Part(member, block, slice(start, start + size), fused_kernels.SavedActivations(*saved)))
        return parts

    def _run(self, rows: int, calls: Sequence[Kernel]) -> None:
        call_and_record(run_together, calls, self._threads_for(rows))

    def _as_layers(self, arrays: Sequence[Array], member: int) -> fused_kernels.MLPWeights:
        """Returns one member's views, in the kernels' layout, of arrays that are shaped like the parameters."""
        count, own = 2 * self._depth + 2, [array[member] if self._is_ensemble else array for array in arrays]
        norms = tuple(array.reshape(-1) for array in own[count:]) or (_NO_ROW,) * (2 * self._depth)
        return fused_kernels.MLPWeights(tuple(own[:count:2]), tuple(own[1:count:2]), norms[::2], norms[1::2])


def _summed(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)


class _FusedMLPFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: FusedMLP, x: Tensor, *_: Tensor) -> Tensor:
        ctx.network, ctx.x = network, x.detach().contiguous().numpy()
        output, ctx.parts = network.forward(ctx.x)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.network.backward(gradient, ctx.x, ctx.parts, ctx.needs_input_grad[1])
