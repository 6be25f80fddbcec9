"""The base of every policy."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from volery.common.agent import Explore
from volery.learner.batch import TensorDict
from volery.learner.networks.encoders import Encoder

ActResult = tuple[Tensor, TensorDict] | tuple[Tensor, TensorDict, TensorDict]
"""The actions, the state for the next step, and any extra columns that the algorithm's `Needs` declare."""


class Policy(nn.Module, ABC):
    """Stacked observations in, the environment's actions out. All that lies between is in the state dict."""

    encoder: Encoder

    def initial_state(self, count: int) -> TensorDict:
        """What each of `count` environments carries from step to step, as at the start of an episode."""
        return {}

    @abstractmethod
    def act(self, obs: TensorDict, state: TensorDict, explore: Explore | None) -> ActResult:
        """Deterministic, unless `explore` is given."""

    def log_density(self, obs: TensorDict, action: Tensor) -> Tensor:
        """Of actions in the environment's units, if the policy has one: [B]."""
        raise NotImplementedError


def normal_like(tensor: Tensor, explore: Explore) -> Tensor:
    """Noise from the actor's own generator, which leaves torch's to the learner."""
    return torch.from_numpy(explore.rng.standard_normal(tuple(tensor.shape), dtype=np.float32))
