"""All of a module's parameters in one buffer, so that a step over them is one kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from volery.learner.backend.mixed import MixedLayer, Perceptron


class FlatParameters:
    """Moves a module's parameters into `master`, and makes it compute in `dtype`.

    With `fuse`, perceptrons that fit the CPU kernels use those. Other mixed layers get working copies.
    """

    def __init__(self, module: nn.Module, dtype: torch.dtype, fuse: bool) -> None:
        from volery.learner.backend.cpu.perceptron import FusedPerceptron  # here, so that actors do not import numba

        self.fuse = fuse
        perceptrons = [
            m for m in module.modules() if fuse and isinstance(m, Perceptron) and FusedPerceptron.fits(m, dtype)
        ]
        covered = {layer for perceptron in perceptrons for layer in perceptron.modules()}
        layers = [m for m in module.modules() if isinstance(m, MixedLayer) and m not in covered]
        layers = [] if dtype == torch.float32 else layers
        mixed = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
        names = {parameter: name for name, parameter in module.named_parameters()}
        self._parameters = list(dict.fromkeys([*mixed, *names]))  # the mixed ones first
        self.names = [names[parameter] for parameter in self._parameters]
        self.master = torch.cat([parameter.detach().flatten() for parameter in self._parameters])
        for parameter, view in zip(self._parameters, self.views(self.master), strict=True):
            parameter.data = view
        self.fused = [FusedPerceptron(perceptron, dtype) for perceptron in perceptrons]
        for perceptron, fused in zip(perceptrons, self.fused, strict=True):
            perceptron.fused = fused

        self._mixed_master = self.master[: sum(parameter.numel() for parameter in mixed)]
        self._working = self._mixed_master.to(dtype)
        copies = [
            part.view_as(parameter).data.requires_grad_(parameter.requires_grad)
            for part, parameter in zip(self._working.split([p.numel() for p in mixed]), mixed, strict=False)
        ]
        for layer, weight, bias in zip(layers, copies[::2], copies[1::2], strict=True):
            layer.working = weight, bias
        self.leaves: list[Tensor] = [*copies, *self._parameters[len(mixed) :]]  # what the forward pass reads

    def views(self, flat: Tensor) -> list[Tensor]:
        """A buffer like `master`, cut into the parameters' shapes."""
        parts = flat.split([parameter.numel() for parameter in self._parameters])
        return [part.view_as(parameter) for part, parameter in zip(parts, self._parameters, strict=True)]

    def refresh(self) -> None:
        """Bring the working copies up to date, after the masters changed."""
        if self._working.numel():
            self._working.copy_(self._mixed_master)


def gradients(loss: Tensor, flats: Sequence[FlatParameters]) -> list[list[Tensor]]:
    """For each, in the order of its `master`. Frozen and unused parameters get zeros, and others are left out."""
    perceptrons = [fused for flat in flats for fused in flat.fused]
    for fused in perceptrons:
        fused.learning = True
    learning = [leaf for flat in flats for leaf in flat.leaves if leaf.requires_grad]
    found = iter(torch.autograd.grad(loss, learning, materialize_grads=True))
    for fused in perceptrons:
        fused.learning = False
    return [[next(found) if leaf.requires_grad else torch.zeros_like(leaf) for leaf in flat.leaves] for flat in flats]
