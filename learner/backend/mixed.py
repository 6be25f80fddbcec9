"""The bases of modules that the backend can make faster. Their parameters stay the fp32 masters either way."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor, nn


class MixedLayer(nn.Module):
    """Can compute from a low-precision copy of its weights, which state dicts and actors never see."""

    weight: nn.Parameter
    bias: nn.Parameter
    working: tuple[Tensor, Tensor] | None = None

    def operands(self) -> tuple[Tensor, Tensor]:
        return self.working or (self.weight, self.bias)


class Perceptron(nn.Module, ABC):
    """Can be given one kernel that stands in for all its layers."""

    is_relu: bool
    fused: Callable[[Tensor], Tensor] | None = None

    @abstractmethod
    def weights_and_biases(self) -> list[nn.Parameter]:
        """Each layer's weight and then its bias, first layer first."""

    @abstractmethod
    def gains_and_shifts(self) -> list[nn.Parameter]:
        """The same for the LayerNorm before each activation, if there is one."""
