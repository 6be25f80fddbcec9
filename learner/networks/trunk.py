"""The first layer of an actor or a critic that sees images."""

import math

import torch
from torch import Tensor, nn

from volery.learner.networks.encoders import Encoder
from volery.learner.networks.layers import Hidden, LayerNorm


class Trunk(nn.Module):
    """Narrows each image's many features to a few, so that they do not drown the rest and the action (Yarats et al.,
    2019). Without images it does nothing."""

    def __init__(self, encoder: Encoder, width: int) -> None:
        super().__init__()
        self._sizes = [encoder.vector_size, *map(math.prod, encoder.image_shapes)]
        self.images = nn.ModuleList(
            nn.Sequential(Hidden(size, width), LayerNorm(width), nn.Tanh()) for size in self._sizes[1:]
        )
        self.size = encoder.vector_size + width * len(self.images)

    def forward(self, features: Tensor) -> Tensor:
        if not self.images:
            return features
        vectors, *images = features.split(self._sizes, dim=1)
        narrowed = [layers(image) for layers, image in zip(self.images, images, strict=True)]
        return torch.cat([vectors, *narrowed], dim=1).float()
