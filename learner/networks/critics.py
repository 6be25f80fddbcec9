"""Action-value networks."""

import torch
from torch import Tensor, nn

from volery.learner.networks.mlp import MLP, NetworkConfig


class Critics(nn.Module):
    def __init__(self, features: int, actions: int, config: NetworkConfig, count: int) -> None:
        super().__init__()
        self.layers = MLP(features + actions, 1, config, members=count)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """[B, features] and [B, actions] in [-1, 1], to [critics, B]."""
        values: Tensor = self.layers(torch.cat([features, action], dim=1))
        return values.squeeze(-1)
