"""The painter's networks: the neural renderer, the ResNets of the policy and the critic, and the discriminator."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from volery.painting.strokes import SHAPE_NUMBERS


class NeuralRenderer(nn.Module):
    """A differentiable imitation of the rasteriser."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        side, layers = size // 8, list[nn.Module]()
        for inputs, outputs in pairwise([SHAPE_NUMBERS, width, 2 * width, 4 * width, 16 * side**2]):
            layers += nn.Linear(inputs, outputs), nn.ReLU()
        layers.append(nn.Unflatten(1, (16, side, side)))
        for inputs, hidden, outputs in (16, 32, 32), (8, 16, 16), (4, 8, 4):
            layers += nn.Conv2d(inputs, hidden, 3, padding=1), nn.ReLU(), nn.Conv2d(hidden, outputs, 3, padding=1)
            layers.append(nn.PixelShuffle(2))
        self.layers = nn.Sequential(*layers)
        for layer in layers:  # with torch's smaller default, the output hardly depends on the stroke at first
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def forward(self, shapes: Tensor) -> Tensor:
        """Returns the logit of how much of each pixel a stroke covers, [B, size, size], from its shape, [B, 10]."""
        logits: Tensor = self.layers(2 * shapes - 1)
        return logits[:, 0].float()

    def paint(self, canvas: Tensor, bundle: Tensor) -> Tensor:
        """Lays a bundle of strokes, [B, strokes, 13], in order onto a canvas, [B, 3, size, size]."""
        masks = self(bundle[..., :SHAPE_NUMBERS].flatten(0, 1)).sigmoid().unflatten(0, bundle.shape[:2])
        for mask, colour in zip(masks.unbind(1), bundle[..., SHAPE_NUMBERS:].unbind(1), strict=True):
            canvas = canvas + mask[:, None] * (colour[..., None, None] - canvas)
        return canvas


class ThresholdReLU(nn.Module):
    """max(x, a) with a learned a, which suits weight normalisation (Xiang and Li, 2017)."""

    def __init__(self) -> None:
        super().__init__()
        self.threshold = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        threshold = self.threshold.to(x.dtype)
        return (x - threshold).relu() + threshold


MakeConv = Callable[[int, int, int, int], nn.Module]
"""Makes a normalised convolution from its inputs, outputs, kernel size and stride."""


def _batch_norm_conv(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


def _weight_norm_conv(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    conv: nn.Module = weight_norm(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2))
    return conv


class _Block(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, stride: int, conv: MakeConv, activation: Callable[[], nn.Module]
    ) -> None:
        super().__init__()
        self.residual = nn.Sequential(conv(inputs, outputs, 3, stride), activation(), conv(outputs, outputs, 3, 1))
        self.shortcut = conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.activation(self.residual(x) + self.shortcut(x))
        return result


class ResNet(nn.Module):
    """A ResNet over images, a plane for the episode's progress, and two for the coordinates. 2 blocks give ResNet-18.

    It halves the image up to five times, but never below 2 pixels a side.
    """

    coordinates: Tensor

    def __init__(self, planes: int, outputs: int, size: int, width: int, blocks: int, is_critic: bool) -> None:
        super().__init__()
        conv, activation = (_weight_norm_conv, ThresholdReLU) if is_critic else (_batch_norm_conv, nn.ReLU)
        layers, inputs = [conv(planes + 3, width, 3, 2), activation()], width
        for stage in range(min(4, size.bit_length() - 3)):
            for block in range(blocks):
                layers.append(_Block(inputs, inputs := width << stage, 1 if block else 2, conv, activation))
        self.layers, self.output = nn.Sequential(*layers), nn.Linear(inputs, outputs)
        if is_critic:  # so that at first the policy follows the reward, and not the noise of an untrained critic
            nn.init.zeros_(self.output.weight), nn.init.zeros_(self.output.bias)
        steps = torch.linspace(0, 1, size)
        self.register_buffer("coordinates", torch.stack(torch.meshgrid(steps, steps, indexing="xy")), persistent=False)

    def forward(self, images: Tensor, progress: Tensor) -> Tensor:
        """Takes images, [B, planes, size, size], and the fraction of the episode's steps that is done, [B]."""
        count, _, height, width = images.shape
        extras = progress[:, None, None, None].expand(-1, 1, height, width), self.coordinates.expand(count, -1, -1, -1)
        planes = torch.cat([images, *extras], dim=1).contiguous(memory_format=torch.channels_last)
        result: Tensor = self.output(self.layers(planes).mean(dim=(2, 3)))
        return result.float()


class Discriminator(nn.Module):
    """The critic of a Wasserstein GAN. It scores how well a canvas copies its target, as a mean over patches."""

    def __init__(self) -> None:
        super().__init__()
        layers = list[nn.Module]()
        for inputs, outputs in pairwise([6, 16, 32, 64, 128, 1]):
            layers += _weight_norm_conv(inputs, outputs, 5, 2), ThresholdReLU()
        self.layers = nn.Sequential(*layers[:-1])
        self.layers[-1].register_parameter("bias", None)  # only differences of scores are ever used

    def forward(self, pair: Tensor) -> Tensor:
        """Takes the target's planes and then the canvas's, [B, 6, size, size]. Returns [B]."""
        scores: Tensor = self.layers(pair)
        return scores.mean(dim=(1, 2, 3))
