"""Adam as one fused kernel over flat fp32 master weights."""

import torch
from torch import Tensor, nn

from volery.learner.backend.flat import FlatParameters


class Optimizer(nn.Module):
    """A module, so that its moments are in the algorithm's state dict: by parameter name, whatever the layout."""

    steps: Tensor

    def __init__(self, flat: FlatParameters, learning_rate: Tensor) -> None:
        super().__init__()
        self.flat = flat
        self._learning_rate = learning_rate
        self._gradient, self._mean, self._square = (torch.zeros_like(flat.master) for _ in range(3))
        self._gradients = flat.views(self._gradient)
        self.register_buffer("steps", flat.master.new_zeros(()))
        for moment, buffer in ("mean", self._mean), ("square", self._square):
            for name, view in zip(flat.names, flat.views(buffer), strict=True):
                self.register_buffer(f"{moment}/{name.replace('.', '/')}", view)

    def minimize(self, loss: Tensor) -> None:
        """One step on this optimiser's parameters alone."""
        torch._foreach_copy_(self._gradients, self.flat.gradients(loss))
        self.steps.add_(1)
        # torch.optim.Adam(fused=True) ends in this same call, but costs a second to import and more on every step.
        torch._fused_adam_(
            [self.flat.master],
            [self._gradient],
            [self._mean],
            [self._square],
            [],
            [self.steps],
            lr=self._learning_rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
        self.flat.refresh()
