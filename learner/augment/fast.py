"""Shift and intensity. Kornia's crop takes floats and loops over the batch; this one gathers bytes in one call."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from volery.common.settings import Count, Settings, Share


def as_floats(images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return images.to(dtype).div_(255) if images.dtype == torch.uint8 else images.to(dtype)


def shift(images: Tensor, pad: int, corners: Tensor) -> Tensor:
    """Pad by repeating the edge, and cut each image out again at its own corner: [B, 2], top and left, to 2 pad."""
    count, _, height, width = images.shape
    windows = functional.pad(images, (pad,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(count, device=images.device), :, corners[:, 0], corners[:, 1]]


def brighten(images: Tensor, factors: Tensor) -> Tensor:
    """By one factor for each image, [B], with no clamp afterwards."""
    white = 255 if images.dtype == torch.uint8 else 1
    # This copy is needed anyway, so it also makes the layout that convolutions are fastest in.
    return images.to(torch.float32, copy=True, memory_format=torch.channels_last).mul_(
        factors.view(-1, 1, 1, 1) / white
    )


def _chosen(images: Tensor, p: float) -> Tensor:
    return torch.rand(len(images), device=images.device) < p


class Shift(Settings):
    pad: Annotated[Count, Field(le=1024)]
    p: Share = 1.0

    def __call__(self, images: Tensor) -> Tensor:
        corners = torch.randint(2 * self.pad + 1, (len(images), 2), device=images.device)
        return shift(images, self.pad, corners.where(_chosen(images, self.p)[:, None], self.pad))


class Intensity(Settings):
    scale: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    p: Share = 1.0

    def __call__(self, images: Tensor) -> Tensor:
        noise = torch.randn(len(images), device=images.device).clamp(-2, 2)
        return brighten(images, 1 + self.scale * noise * _chosen(images, self.p))
