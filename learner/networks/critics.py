"""Action-value networks."""

import torch
from torch import Tensor, nn

from volery.learner.networks.encoders import Encoder
from volery.learner.networks.mlp import MLP, ActorCriticNetworkConfig
from volery.learner.networks.trunk import Trunk


class Critics(nn.Module):
    def __init__(self, encoder: Encoder, actions: int, config: ActorCriticNetworkConfig, count: int) -> None:
        super().__init__()
        self.trunk = Trunk(encoder, config.image_features)
        self.layers = MLP(self.trunk.size + actions, 1, config, members=count)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """[B, features] and [B, actions] in [-1, 1], to [critics, B]."""
        values: Tensor = self.layers(torch.cat([self.trunk.forward(features), action], dim=1))
        return values.squeeze(-1)
