"""Convolutional architectures, which turn images [B, planes, H, W], where white is 1, into feature maps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor, nn

from volery.learner.networks.layers import Conv, GroupNorm

Activation = Callable[[], nn.Module]
EncoderName = Literal["auto", "simple", "der", "nature", "drq", "impala", "resnet18"]


class ResidualBlock(nn.Module):
    """Adds a shortcut, by default the input itself, to the output of some layers."""

    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.layers(x) + self.shortcut(x)
        return total


class CentrePixels(nn.Module):
    """Shifts pixels from [0, 1] to [-0.5, 0.5]."""

    def forward(self, x: Tensor) -> Tensor:
        return x - 0.5


def _conv_stack(layers: list[tuple[int, int, int]], planes: int, relu: Activation) -> list[nn.Module]:
    """Builds unpadded convolutions with ReLUs, from each layer's channels, kernel size and stride."""
    inputs = [planes, *(channels for channels, _, _ in layers)]
    return [part for count, layer in zip(inputs, layers, strict=False) for part in (Conv(count, *layer), relu())]


def _drq(planes: int, relu: Activation) -> list[nn.Module]:
    """Yarats et al., 2021."""
    return [CentrePixels(), *_conv_stack([(32, 3, 2), (32, 3, 1), (32, 3, 1), (32, 3, 1)], planes, relu)]


def _impala(planes: int, relu: Activation) -> list[nn.Module]:
    """Espeholt et al., 2018, figure 3."""
    layers: list[nn.Module] = []
    for inputs, channels in (planes, 16), (16, 32), (32, 32):
        conv = partial(Conv, channels, channels, 3, padding=1)
        layers += [Conv(inputs, channels, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)]
        layers += [ResidualBlock(nn.ReLU(), conv(), relu(), conv()) for _ in range(2)]
    return [*layers, relu()]


def _resnet18(planes: int, relu: Activation) -> list[nn.Module]:
    """He et al., 2016, without the final pooling, which would discard where things are.

    Group normalisation replaces batch normalisation, so that one observation is encoded as it would be in a batch.
    """

    def normed(inputs: int, channels: int, kernel: int, stride: int) -> nn.Module:
        return nn.Sequential(Conv(inputs, channels, kernel, stride, padding=kernel // 2), GroupNorm(channels))

    layers, inputs = [normed(planes, 64, 7, 2), relu(), nn.MaxPool2d(3, stride=2, padding=1)], 64
    for channels in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = 1 if channels == inputs else 2
        shortcut = normed(inputs, channels, 1, stride) if stride > 1 else None
        block = normed(inputs, channels, 3, stride), relu(), normed(channels, channels, 3, 1)
        layers, inputs = [*layers, ResidualBlock(*block, shortcut=shortcut), relu()], channels
    return layers


@dataclass(frozen=True)
class ConvArchitecture:
    """One choice of `algo.encoder`: how to build its layers, and the smallest image that it accepts."""

    layers: Callable[[int, Activation], list[nn.Module]]
    min_side: int
    """The minimum length of an image's shorter side, in pixels."""

    def build(self, planes: int, dropout: float) -> nn.Sequential:
        relu = partial(nn.ReLU, inplace=True)
        with_dropout = (lambda: nn.Sequential(relu(), nn.Dropout(dropout))) if dropout else relu
        return nn.Sequential(*self.layers(planes, with_dropout))


ARCHITECTURES = {
    "simple": ConvArchitecture(partial(_conv_stack, [(32, 3, 2), (64, 3, 2)]), min_side=7),
    "der": ConvArchitecture(partial(_conv_stack, [(32, 5, 5), (64, 5, 5)]), min_side=25),  # van Hasselt et al., 2019
    "nature": ConvArchitecture(
        partial(_conv_stack, [(32, 8, 4), (64, 4, 2), (64, 3, 1)]), min_side=36
    ),  # Mnih et al., 2015
    "drq": ConvArchitecture(_drq, min_side=15),
    "impala": ConvArchitecture(_impala, min_side=8),
    "resnet18": ConvArchitecture(_resnet18, min_side=32),
}
