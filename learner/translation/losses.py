"""The translators' losses, and the pool of earlier fakes that CycleGAN's discriminators see."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def least_squares(scores: Tensor, as_real: bool) -> Tensor:
    """The loss for scores that should be 1 if the images are to count as real, and 0 if not (Mao et al., 2017)."""
    return (scores - float(as_real)).square().mean()


def cross_entropy(scores: Tensor, as_real: bool) -> Tensor:
    """The same for scores that are logits."""
    return functional.softplus(-scores if as_real else scores).mean()


def mean_distance(images: Tensor, others: Tensor) -> Tensor:
    return (images - others).abs().mean()


def foreground(images: Tensor, background: Tensor) -> Tensor:
    """Returns [B, 1, H, W], which is 1 where a pixel is much further from the background than most of its picture."""
    distance = (images - background).square().mean(dim=1, keepdim=True)
    limit = torch.minimum(3 * distance.mean(dim=(2, 3), keepdim=True), distance.amax(dim=(2, 3), keepdim=True) / 2)
    return (distance > limit).float()


def masked_distance(images: Tensor, others: Tensor, mask: Tensor) -> Tensor:
    """The mean L1 distance over the pixels where `mask` is 1, or zero if there are none."""
    return ((images - others).abs().mean(dim=-3, keepdim=True) * mask).sum() / mask.sum().clamp(min=1)


def overlap_distance(fakes: Tensor, fake_masks: Tensor, reals: Tensor, real_masks: Tensor) -> Tensor:
    """Compares each fake with up to 4 real pictures, at the pixels where both show foreground.

    Two things in the same place are usually the same thing. Without this hint, the adversarial loss often settles on
    giving each thing the colour of another.
    """
    shifts = range(min(len(reals), 4))
    others, masks = (torch.stack([x.roll(shift, 0) for shift in shifts]) for x in (reals, real_masks))
    return masked_distance(fakes, others, fake_masks * masks)


class ImagePool(nn.Module):
    """Keeps earlier fakes. Once it is full, each new one is swapped for a random old one with a probability of 0.5.

    It makes its choices on the device and without branches, so that an update can be captured.
    """

    images: Tensor
    count: Tensor

    def __init__(self, capacity: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("images", torch.zeros(capacity, *shape))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    @torch.no_grad()
    def forward(self, fakes: Tensor) -> Tensor:
        if not (capacity := len(self.images)):
            return fakes.detach()
        returned = []
        for new, (coin, place) in zip(fakes.split(1), torch.rand(len(fakes), 2, device=fakes.device), strict=True):
            is_full = self.count == capacity
            slot = torch.where(is_full, (place * capacity).long().clamp(max=capacity - 1), self.count)
            old, swaps = self.images.index_select(0, slot), is_full & (coin < 0.5)
            self.images.index_copy_(0, slot, torch.where(swaps | ~is_full, new, old))
            self.count.add_(1).clamp_(max=capacity)
            returned.append(torch.where(swaps, old, new))
        return torch.cat(returned)
