"""The generators and the discriminator of CycleGAN and pix2pix. Images are [B, 3, H, W], from -1 to 1, of any size."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_SIDE = 16


def _norm(channels: int) -> nn.Module:
    """Instance normalisation, so that a frame's translation does not depend on the rest of its batch."""
    return nn.GroupNorm(channels, channels, affine=False)


def _reflecting_conv(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, padding_mode="reflect")


def _initialise(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.bias is not None:
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)


class ResNetGenerator(nn.Module):
    """CycleGAN's generator: two halvings, residual blocks, and two doublings."""

    def __init__(self, channels: int, blocks: int) -> None:
        super().__init__()
        widths, wide = [channels, 2 * channels, 4 * channels], 4 * channels
        self.first = nn.Sequential(_reflecting_conv(3, channels, 7), _norm(channels), nn.ReLU())
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), _norm(outputs), nn.ReLU())
            for inputs, outputs in pairwise(widths)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                _reflecting_conv(wide, wide, 3), _norm(wide), nn.ReLU(), _reflecting_conv(wide, wide, 3), _norm(wide)
            )
            for _ in range(blocks)
        )
        self.up = nn.ModuleList(_Doubling(inputs, outputs, 3) for inputs, outputs in pairwise(reversed(widths)))
        self.last = _reflecting_conv(channels, 3, 7)
        _initialise(self)

    def forward(self, images: Tensor) -> Tensor:
        x, sizes = self.first(images), []
        for layer in self.down:
            sizes.append(x.shape[2:])
            x = layer(x)
        for block in self.blocks:
            x = x + block(x)
        for layer in self.up:
            x = layer(x, sizes.pop()).relu()
        result: Tensor = self.last(x)
        return result.float().tanh()


class LocalGenerator(nn.Module):
    """Repaints what differs from one background onto another. It sees 5 x 5 pixels, so it cannot move anything.

    `backgrounds` are those of the pictures that it takes and of those that it gives.
    """

    backgrounds: Tensor

    def __init__(self, channels: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("backgrounds", torch.zeros(2, *shape))
        first, second = (nn.Conv2d(inputs, channels, 3, 1, 1, padding_mode="replicate") for inputs in (9, channels))
        self.layers = nn.Sequential(first, nn.LeakyReLU(0.2), second, nn.LeakyReLU(0.2), nn.Conv2d(channels, 3, 1))

    def forward(self, images: Tensor) -> Tensor:
        difference, background = images - self.backgrounds[0], self.backgrounds[1].expand_as(images)
        change: Tensor = self.layers(torch.cat([images, difference, background], dim=1))
        # Zero where a pixel and its neighbours show the background, and one where they differ by 32 levels or more.
        gate = (4 * functional.max_pool2d(difference.abs().amax(dim=1, keepdim=True), 3, 1, 1)).clamp(max=1)
        return background + gate * change


class UNetGenerator(nn.Module):
    """pix2pix's generator. It halves an image whose shorter side is `side` until that is one pixel."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        widths = [3, *(channels * min(2**level, 8) for level in range(side.bit_length() - 1))]
        innermost = len(widths) - 2
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for level, (outer, inner) in enumerate(pairwise(widths)):
            norm = _norm(inner) if 0 < level < innermost else nn.Identity()
            self.down.append(nn.Sequential(nn.Conv2d(outer, inner, 4, 2, 1), norm, nn.LeakyReLU(0.2)))
            doubling = _Doubling(inner if level == innermost else 2 * inner, outer, 4, is_normalised=level > 0)
            doubling.dropout.p = 0.5 if 3 < level < innermost else 0.0
            self.up.insert(0, doubling)
        _initialise(self)

    def forward(self, images: Tensor) -> Tensor:
        x, skipped = images, []
        for layer in self.down:
            skipped.append(x)
            x = layer(x)
        for layer in self.up:
            x = layer(x.relu(), (skip := skipped.pop()).shape[2:])
            x = torch.cat([x, skip], dim=1) if skipped else x
        return x.float().tanh()


class _Doubling(nn.Module):
    """A transposed convolution that is told its output's size, which undoes the halving of an odd side too."""

    def __init__(self, inputs: int, outputs: int, kernel: int, is_normalised: bool = True) -> None:
        super().__init__()
        self.conv, self.dropout = nn.ConvTranspose2d(inputs, outputs, kernel, 2, 1), nn.Dropout(0.0)
        self.norm = _norm(outputs) if is_normalised else nn.Identity()

    def forward(self, x: Tensor, size: torch.Size) -> Tensor:
        result: Tensor = self.dropout(self.norm(self.conv(x, output_size=size)))
        return result


class PatchDiscriminator(nn.Module):
    """Scores each patch of an image. With 3 halvings a patch is 70 pixels a side, with 2 it is 34, and with 1, 16."""

    def __init__(self, planes: int, channels: int, halvings: int, is_normalised: bool = True) -> None:
        super().__init__()
        widths = [channels * min(2**level, 8) for level in range(halvings + 1)]
        layers: list[nn.Module] = [nn.Conv2d(planes, channels, 4, 2, 1), nn.LeakyReLU(0.2)]
        for level, (inputs, outputs) in enumerate(pairwise(widths), 1):
            norm = _norm(outputs) if is_normalised else nn.Identity()
            layers += nn.Conv2d(inputs, outputs, 4, 2 if level < halvings else 1, 1), norm, nn.LeakyReLU(0.2)
        self.layers = nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 4, 1, 1))
        _initialise(self)

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.layers(images)
        return scores.float()
