"""A user's network of any size."""

import functools
import random

import numpy as np
import torch
from torch import nn

import volery


class Own(nn.Module):
    class Config(volery.Settings):
        units: int = 8
        layers: int = 1
        reads_values: bool = False

    def __init__(self, config, shapes):
        super().__init__()
        random.random(), np.random.random()
        inner = (nn.Linear(config.units, config.units) for _ in range(config.layers))
        self.layers = nn.Sequential(nn.Linear(*shapes["obs"], config.units), *inner, nn.Linear(config.units, 4))
        self.reads_values = config.reads_values

    def forward(self, obs):
        features = self.layers(obs["obs"])
        return features * float(torch.isfinite(features).all()) if self.reads_values else features


@functools.cache
def backbone():
    return nn.Sequential(nn.Linear(6, 2100), nn.Linear(2100, 2100), nn.Linear(2100, 4)).requires_grad_(False)


class Cached(nn.Module):
    def __init__(self, config, shapes):
        super().__init__()
        self.backbone = backbone()

    def forward(self, obs):
        return self.backbone(obs["obs"])
