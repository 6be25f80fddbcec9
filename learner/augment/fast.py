"""Fast shift and intensity augmentations. Kornia's crop takes floats and loops over the batch; ours copies bytes."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from volery.common.settings import Count, Settings, UnitInterval


def as_floats(images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return images.to(dtype).div_(255) if images.dtype == torch.uint8 else images.to(dtype)


def _are_cpu_bytes(images: Tensor) -> bool:
    return images.is_cpu and images.dtype == torch.uint8


def shift(images: Tensor, pad: int, corners: Tensor) -> Tensor:
    """Pads by repeating the edge, and crops each image at its own corner. corners: [B, 2], top and left, 0 to 2 pad."""
    if _are_cpu_bytes(images):
        from volery.learner.augment.kernels import shifted  # imported late, so that most actors need no numba

        return torch.from_numpy(shifted(images.contiguous().numpy(), (corners - pad).contiguous().numpy()))
    count, planes, height, width = images.shape
    padded = functional.pad(images, (pad,) * 4, mode="replicate").contiguous()
    planes_start = torch.arange(0, padded.numel(), padded[0, 0].numel(), device=images.device).view(count, planes, 1)
    rows = corners[:, 0, None, None] + torch.arange(height, device=images.device)
    starts = planes_start + rows * padded.shape[3] + corners[:, 1, None, None]
    # This copies whole rows, where indexing would take each pixel by itself.
    return padded.flatten().unfold(0, width, 1).index_select(0, starts.flatten()).view(images.shape)


def channels_last(images: Tensor) -> Tensor:
    """Converts to the layout that convolutions are fastest in. Stacking planes is faster than torch's conversion."""
    if images.is_contiguous(memory_format=torch.channels_last):
        return images
    return torch.stack(images.unbind(1), dim=-1).movedim(-1, 1)


def brighten(images: Tensor, factors: Tensor) -> Tensor:
    """Multiplies each image by its own factor, [B], without clamping the result."""
    if _are_cpu_bytes(images) and images.shape[1] == 4:  # the usual stack
        from volery.learner.augment.kernels import scaled_stacks

        return torch.from_numpy(scaled_stacks(images.contiguous().numpy(), (factors / 255).numpy())).movedim(-1, 1)
    white = 255 if images.dtype == torch.uint8 else 1
    # Bytes are cheaper to rearrange than the floats that they become here.
    return channels_last(images).to(torch.float32, copy=True).mul_(factors.view(-1, 1, 1, 1) / white)


def _random_mask(images: Tensor, p: float) -> Tensor:
    return torch.rand(len(images), device=images.device) < p


class RandomShift(Settings):
    """DrQ's random shift by up to `pad` pixels, applied to each image with probability `p`."""

    pad: Annotated[Count, Field(le=1024)]
    p: UnitInterval = 1.0

    def __call__(self, images: Tensor) -> Tensor:
        corners = torch.randint(2 * self.pad + 1, (len(images), 2), device=images.device)
        return shift(images, self.pad, corners.where(_random_mask(images, self.p)[:, None], self.pad))


class RandomIntensity(Settings):
    """SPR's random change of brightness, applied to each image with probability `p`."""

    scale: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    p: UnitInterval = 1.0

    def __call__(self, images: Tensor) -> Tensor:
        noise = torch.randn(len(images), device=images.device).clamp(-2, 2)
        return brighten(images, 1 + self.scale * noise * _random_mask(images, self.p))
