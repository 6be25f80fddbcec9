"""The updates of flat fp32 master weights: Adam as one fused kernel, and Polyak averaging for target networks."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from volery.learner.backend.parameters import FlatParameters, gradients
from volery.learner.backend.tape import call_and_record

USUAL_BETAS = 0.9, 0.999


class Optimizer(nn.Module):
    """The base class of optimisers. By itself it does nothing, which suits a module without parameters."""

    def minimize(self, loss: Tensor) -> None:
        """Takes one gradient step on this optimiser's parameters only."""
        minimize(loss, self)


class Adam(Optimizer):
    """Adam on a flat parameter buffer.

    It is a module, so that its moments are in the algorithm's state dict, by parameter name whatever the layout.
    """

    steps: Tensor

    def __init__(
        self,
        flat: FlatParameters,
        learning_rate: Tensor,
        epsilon: float,
        max_norm: float | None,
        betas: tuple[float, float] = USUAL_BETAS,
    ) -> None:
        super().__init__()
        self.flat = flat
        self._learning_rate = learning_rate
        self._epsilon, self._betas = epsilon, betas
        self._max_norm = max_norm
        self._gradient, self._mean, self._square = (torch.zeros_like(flat.master) for _ in range(3))
        self._unclipped_norm = flat.master.new_zeros(())
        self._gradients = flat.views(self._gradient)
        self.register_buffer("steps", flat.master.new_zeros(()))
        for moment, buffer in ("mean", self._mean), ("square", self._square):
            for name, view in zip(flat.names, flat.views(buffer), strict=True):
                self.register_buffer(f"{moment}/{name.replace('.', '/')}", view)

    def step(self, gradients: list[Tensor]) -> None:
        torch._foreach_copy_(self._gradients, gradients)
        clip_divisor = None
        if self._max_norm:
            clip_divisor = (self._unclipped_norm.copy_(self._norm()) / self._max_norm).clamp(min=1)
        self.steps.add_(1)
        if self.flat.fuse and self._betas == USUAL_BETAS:  # the kernel has no others
            self._step_with_numba(clip_divisor)
        else:
            self._step_with_torch(clip_divisor)
        self.flat.refresh()

    def gradient_norm(self) -> Tensor:
        """Of the latest step, before clipping."""
        return self._unclipped_norm if self._max_norm else self._norm()

    def _norm(self) -> Tensor:
        return self._gradient.dot(self._gradient).sqrt()

    def _step_with_numba(self, clip_divisor: Tensor | None) -> None:
        from volery.learner.backend.cpu.fused_kernels import adam  # imported late, so that actors need no numba

        gradient = self._gradient if clip_divisor is None else self._gradient.div_(clip_divisor)
        tensors = self.flat.master, gradient, self._mean, self._square, self.steps, self._learning_rate
        call_and_record(adam, *(tensor.numpy() for tensor in tensors), self._epsilon)

    def _step_with_torch(self, clip_divisor: Tensor | None) -> None:
        # torch.optim.Adam(fused=True) ends in this same call, but costs a second to import and more on every step.
        torch._fused_adam_(
            [self.flat.master],
            [self._gradient],
            [self._mean],
            [self._square],
            [],
            [self.steps],
            lr=self._learning_rate,
            beta1=self._betas[0],
            beta2=self._betas[1],
            weight_decay=0.0,
            eps=self._epsilon,
            amsgrad=False,
            maximize=False,
            grad_scale=clip_divisor,  # it divides the gradient
        )


def minimize(loss: Tensor, *optimizers: Optimizer) -> None:
    """Runs one backward pass, and then a step of each optimiser."""
    active = [optimizer for optimizer in optimizers if isinstance(optimizer, Adam)]
    for optimizer, grads in zip(active, gradients(loss, [optimizer.flat for optimizer in active]), strict=True):
        optimizer.step(grads)


class TargetNetwork(nn.Module):
    """A frozen copy of a network, which follows it by Polyak averaging."""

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
        """Moves the fraction `tau` of the way to the source. It uses fp32, as bf16 would round so small a move away."""
        torch._foreach_lerp_(*self._pairs, tau)
        self.flat.refresh()
        for buffer_copy, source in self._buffer_pairs:
            buffer_copy.copy_(source)
