"""A module's fp32 master weights in one flat buffer, and the low-precision copies and fused kernels that read them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


class MixedPrecisionLayer(nn.Module):
    """A layer that can compute from a low-precision copy of its weights, which state dicts and actors never see."""

    weight: nn.Parameter
    bias: nn.Parameter
    working: tuple[Tensor, Tensor] | None = None

    def operands(self) -> tuple[Tensor, Tensor]:
        return self.working or (self.weight, self.bias)


class FusableMLP(nn.Module, ABC):
    """An MLP whose layers can all be replaced by one fused kernel."""

    activation_name: str
    fused: Callable[[Tensor], Tensor] | None = None

    @abstractmethod
    def weights_and_biases(self) -> list[nn.Parameter]:
        """Returns each layer's weight and then its bias, first layer first."""

    @abstractmethod
    def gains_and_shifts(self) -> list[nn.Parameter]:
        """Returns each LayerNorm's gain and then its shift, first layer first. It is empty without LayerNorm."""


class FlatParameters:
    """Moves a module's parameters into one fp32 buffer, `master`, and makes the module compute in `dtype`.

    With `fuse`, MLPs that fit the CPU kernels use those. Other mixed-precision layers get working copies in `dtype`.
    """

    def __init__(self, module: nn.Module, dtype: torch.dtype, fuse: bool) -> None:
        from volery.learner.backend.cpu.fused_mlp import FusedMLP  # imported late, so that actors need no numba

        self.fuse = fuse
        mlps = [m for m in module.modules() if fuse and isinstance(m, FusableMLP) and FusedMLP.fits(m, dtype)]
        covered = {layer for mlp in mlps for layer in mlp.modules()}
        layers = [m for m in module.modules() if isinstance(m, MixedPrecisionLayer) and m not in covered]
        layers = [] if dtype == torch.float32 else layers
        mixed = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
        names = {parameter: name for name, parameter in module.named_parameters()}
        self._parameters = list(dict.fromkeys([*mixed, *names]))  # the mixed-precision ones first
        self.names = [names[parameter] for parameter in self._parameters]
        self.master = torch.cat([parameter.detach().flatten() for parameter in self._parameters])
        for parameter, view in zip(self._parameters, self.views(self.master), strict=True):
            parameter.data = view
        self.fused = [FusedMLP(mlp, dtype) for mlp in mlps]
        for mlp, fused in zip(mlps, self.fused, strict=True):
            mlp.fused = fused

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
        """Splits a buffer like `master` into views with the parameters' shapes."""
        parts = flat.split([parameter.numel() for parameter in self._parameters])
        return [part.view_as(parameter) for part, parameter in zip(parts, self._parameters, strict=True)]

    def refresh(self) -> None:
        """Updates the working copies after the master weights have changed."""
        if self._working.numel():
            self._working.copy_(self._mixed_master)


def gradients(loss: Tensor, flats: Sequence[FlatParameters]) -> list[list[Tensor]]:
    """Returns the gradients for each of `flats`, in the order of its `master`.

    Frozen and unused parameters get zeros. No gradients are computed for parameters outside `flats`.
    """
    mlps = [fused for flat in flats for fused in flat.fused]
    for fused in mlps:
        fused.needs_weight_grads = True
    trainable = [leaf for flat in flats for leaf in flat.leaves if leaf.requires_grad]
    grads = iter(torch.autograd.grad(loss, trainable, materialize_grads=True))
    for fused in mlps:
        fused.needs_weight_grads = False
    return [[next(grads) if leaf.requires_grad else torch.zeros_like(leaf) for leaf in flat.leaves] for flat in flats]
