"""The base of every policy, and the mapping between a network's actions and an environment's."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from volery.common.agent import Explore
from volery.common.errors import UserError
from volery.common.spec import Field, Spec
from volery.learner.batch import Tree


class Act(NamedTuple):
    action: Tensor
    state: Tree


class Policy(nn.Module, ABC):
    """Raw observations in, the environment's actions out. All that lies between is in the state dict."""

    def initial_state(self, count: int) -> Tree:
        """What each of `count` environments carries from step to step, as at the start of an episode."""
        return {}

    @abstractmethod
    def act(self, obs: Tree, state: Tree, explore: Explore | None) -> Act:
        """Deterministic, unless `explore` is given."""


def normal_like(tensor: Tensor, explore: Explore) -> Tensor:
    """Noise from the actor's own generator, which leaves torch's to the learner."""
    return torch.from_numpy(explore.rng.standard_normal(tuple(tensor.shape), dtype=np.float32))


class UnfitSpace(UserError):
    """The caller adds the names of the algorithm and the environment."""

    def __init__(self, needed: str, found: str, way_out: str) -> None:
        super().__init__(needed, found, way_out)


def require_bounded_actions(spec: Spec) -> None:
    if spec.action.discrete:
        raise UnfitSpace("continuous actions", spec.action_space, "Use an environment whose actions are a float Box.")
    # Some environments write the largest float32 for "no limit".
    if not all(math.isfinite(bound) and abs(bound) < 1e30 for bound in (*spec.action.low, *spec.action.high)):
        raise UnfitSpace("bounded actions", spec.action_space, "Give the action space finite limits.")


class ActionScale(nn.Module):
    """Networks work with flat actions in [-1, 1]."""

    low: Tensor
    high: Tensor

    def __init__(self, action: Field) -> None:
        super().__init__()
        self.size = action.size
        self._shape = action.shape
        self._dtype: torch.dtype = getattr(torch, action.dtype)
        exact = torch.promote_types(self._dtype, torch.float32)
        self.register_buffer("low", torch.tensor(action.low, dtype=exact))
        self.register_buffer("high", torch.tensor(action.high, dtype=exact))

    def to_env(self, unit: Tensor) -> Tensor:
        action = torch.lerp(self.low, self.high, (unit.to(self.low.dtype) + 1) / 2).clamp(self.low, self.high)
        return action.to(self._dtype).reshape(len(unit), *self._shape)

    def to_unit(self, action: Tensor) -> Tensor:
        span = (self.high - self.low).clamp(min=1e-30)  # a dimension may be fixed
        return (2 * (action.reshape(len(action), -1) - self.low) / span - 1).float()
