"""The base of every policy, and the mapping between a network's actions and an environment's."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from volery.common.agent import Explore
from volery.common.errors import UserError
from volery.common.spec import Field, Spec
from volery.learner.batch import Tree
from volery.learner.networks.encoders import Encoder

_MOST_ACTIONS = 4096


Act = tuple[Tensor, Tree]
"""The actions, and the state for the next step."""


class Policy(nn.Module, ABC):
    """Stacked observations in, the environment's actions out. All that lies between is in the state dict."""

    encoder: Encoder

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


def _require_bounded_actions(spec: Spec) -> None:
    if spec.action.discrete:
        raise UnfitSpace(
            "continuous actions", spec.action_space, "Use dqn, or an environment whose actions are a float Box."
        )
    # Some environments write the largest float32 for "no limit".
    if not all(math.isfinite(bound) and abs(bound) < 1e30 for bound in (*spec.action.low, *spec.action.high)):
        raise UnfitSpace("bounded actions", spec.action_space, "Give the action space finite limits.")


def _require_discrete_actions(spec: Spec) -> None:
    if not spec.action.discrete:
        raise UnfitSpace("discrete actions", spec.action_space, "Use sac, td3, ddpg or drqv2.")
    if math.prod(_choices(spec.action)) > _MOST_ACTIONS:
        raise UnfitSpace(f"at most {_MOST_ACTIONS:,} different actions", spec.action_space, "Offer fewer.")


def _choices(action: Field) -> list[int]:
    return [int(high - low) + 1 for low, high in zip(action.low, action.high, strict=True)]


class ActionIndex(nn.Module):
    """Networks number the actions from 0. If an action has several parts, every combination of them gets a number."""

    low: Tensor
    choices: Tensor
    strides: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        _require_discrete_actions(spec)
        action = spec.action
        choices = _choices(action)
        self.count = math.prod(choices)
        self._shape = action.shape
        self._dtype: torch.dtype = getattr(torch, action.dtype)
        self.register_buffer("low", torch.tensor(action.low, dtype=torch.float64).long())
        self.register_buffer("choices", torch.tensor(choices))
        self.register_buffer("strides", torch.tensor([math.prod(choices[part + 1 :]) for part in range(action.size)]))

    def to_env(self, index: Tensor) -> Tensor:
        return (self.low + index[:, None] // self.strides % self.choices).to(self._dtype).reshape(-1, *self._shape)

    def to_index(self, action: Tensor) -> Tensor:
        """With any leading axes. The zeros that pad a sequence may not be an action, and become the nearest one."""
        parts = action.reshape(*action.shape[: action.dim() - len(self._shape)], -1).long() - self.low
        return (parts.clamp(min=0).minimum(self.choices - 1) * self.strides).sum(dim=-1)


class ActionScale(nn.Module):
    """Networks work with flat actions in [-1, 1]."""

    low: Tensor
    high: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        _require_bounded_actions(spec)
        action = spec.action
        self.size = action.size
        self._shape = action.shape
        self._dtype: torch.dtype = getattr(torch, action.dtype)
        exact = torch.promote_types(self._dtype, torch.float32)
        self.register_buffer("low", torch.tensor(action.low, dtype=exact))
        self.register_buffer("high", torch.tensor(action.high, dtype=exact))

    def to_env(self, unit: Tensor) -> Tensor:
        action = torch.lerp(self.low, self.high, (unit.to(self.low.dtype) + 1) / 2).clamp(self.low, self.high)
        return action.to(self._dtype).reshape(-1, *self._shape)

    def to_unit(self, action: Tensor) -> Tensor:
        span = (self.high - self.low).clamp(min=1e-30)  # a dimension may be fixed
        return (2 * (action.reshape(len(action), -1) - self.low) / span - 1).float()
