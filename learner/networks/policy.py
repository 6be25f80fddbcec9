"""The base class of policies."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from volery.common.agent import Explore
from volery.learner.batch import TensorDict
from volery.learner.networks.encoders import Encoder

ActResult = tuple[Tensor, TensorDict] | tuple[Tensor, TensorDict, TensorDict]
"""The actions, the state for the next step, and any extra columns that the algorithm's `Requirements` declare."""


class Policy(nn.Module, ABC):
    """The base class of policies, which map stacked observations to the environment's actions.

    Everything that a policy needs for that is in its state dict.
    """

    encoder: Encoder

    def initial_state(self, count: int) -> TensorDict:
        """Returns the state that each of `count` environments starts an episode with, and carries from step to step."""
        return {}

    @abstractmethod
    def act(self, obs: TensorDict, state: TensorDict, explore: Explore | None) -> ActResult:
        """Returns the actions and the next state. It is deterministic unless `explore` is given."""

    def log_density(self, obs: TensorDict, action: Tensor) -> Tensor:
        """Returns the log-density, [B], of actions in the environment's units. Only stochastic policies have one."""
        raise NotImplementedError


def normal_like(tensor: Tensor, explore: Explore) -> Tensor:
    """Returns standard normal noise from the actor's own generator, so that torch's is left to the learner."""
    return torch.from_numpy(explore.rng.standard_normal(tuple(tensor.shape), dtype=np.float32))
