"""The base class of policies, and the noise and schedules with which they explore."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from volery.common.agent import Explore
from volery.common.spec import Array
from volery.learner.backend.tape import call_and_record
from volery.learner.batch import TensorDict
from volery.learner.networks.encoders import Encoder

ActResult = tuple[Tensor, TensorDict] | tuple[Tensor, TensorDict, TensorDict]
"""The actions, the state for the next step, and any extra columns that the algorithm's `Requirements` declare."""


class Policy(nn.Module, ABC):
    """The base class of policies, which map stacked observations to the environment's actions.

    Everything that a policy needs for that is in its state dict.
    """

    capturable: ClassVar[bool] = False
    """Whether `act` may be recorded and may run on any device, as it takes its noise and schedules from this module.
    Subclasses do not inherit this."""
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


class ScheduledValue(nn.Module):
    """A number that exploration depends on, such as epsilon. It is a tensor, as a recording would freeze a float."""

    value: Tensor

    def __init__(self, schedule: Callable[[Explore], float]) -> None:
        super().__init__()
        self._schedule, self._current = schedule, 0.0
        self.register_buffer("value", torch.zeros((), dtype=torch.float64), persistent=False)

    def forward(self, explore: Explore) -> Tensor:
        if (current := self._schedule(explore)) != self._current:
            self._current = current
            self.value.fill_(current)
        return self.value


# Noise for exploration. On a CPU it comes from the actor's own generator, so that torch's is left to the learner.


def normal_like(tensor: Tensor, explore: Explore) -> Tensor:
    if not tensor.is_cpu:
        return torch.randn(tensor.shape, device=tensor.device)
    return _drawn(tensor, torch.float32, lambda out: explore.rng.standard_normal(dtype=np.float32, out=out))


def uniform_like(tensor: Tensor, explore: Explore) -> Tensor:
    if not tensor.is_cpu:
        return torch.rand(tensor.shape, device=tensor.device)
    return _drawn(tensor, torch.float64, lambda out: explore.rng.random(out=out))


def gumbel_like(tensor: Tensor, explore: Explore) -> Tensor:
    if not tensor.is_cpu:
        return -torch.empty(tensor.shape, device=tensor.device).exponential_().log()
    return _drawn(tensor, torch.float64, lambda out: np.copyto(out, explore.rng.gumbel(size=out.shape)))


def _drawn(like: Tensor, dtype: torch.dtype, fill: Callable[[Array], object]) -> Tensor:
    call_and_record(fill, (noise := torch.empty(like.shape, dtype=dtype)).numpy())
    return noise
