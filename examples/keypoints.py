"""A network of your own, for any algorithm: each image as a few points (Levine et al., 2016), beside the vectors.

volery train sac --env turret:Turret --steps 4000 --algo.network keypoints:Keypoints --algo.points 4
"""

import torch
from torch import nn

import volery


class Keypoints(nn.Module):
    """An encoder that turns each image into keypoint coordinates with a spatial softmax."""

    capturable = True  # it keeps nothing that changes in Python

    class Config(volery.Settings):
        points: int = 8
        """The number of keypoints to find in each image."""

    def __init__(self, config: Config, shapes: dict[str, tuple[int, ...]]) -> None:
        """In `shapes`, an image is (channels, height, width), and anything else is (size,)."""
        super().__init__()
        self.finders = nn.ModuleDict(
            {name: nn.Conv2d(shape[0], config.points, 4, stride=2) for name, shape in shapes.items() if len(shape) == 3}
        )

    def forward(self, obs: dict[str, torch.Tensor]) -> torch.Tensor:
        """Maps float tensors of those shapes, with a batch axis in front, to [B, features]."""
        parts = [value for name, value in obs.items() if name not in self.finders]
        for name, finder in self.finders.items():
            maps = finder(obs[name])
            attention = (10 * maps).flatten(2).softmax(dim=2).view_as(maps)
            for marginal in attention.sum(dim=2), attention.sum(dim=3):
                parts.append(marginal @ torch.linspace(-1, 1, marginal.shape[2], device=marginal.device))
        return torch.cat(parts, dim=1)
