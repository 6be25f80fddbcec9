"""The mappings between a network's actions and an environment's."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from volery.common.errors import UserError
from volery.common.spec import MASK_COLUMN, NO_LIMIT, ArraySpec, Spec
from volery.learner.batch import TensorDict

MAX_ACTIONS = 4096
TOO_MANY_CHOICES = "Offer fewer, or split the action into the parts of a MultiDiscrete and use ppo."


class UnsupportedSpace(UserError):
    """The algorithm cannot use one of the environment's spaces. The caller adds both names to the message."""

    def __init__(self, needed: str, found: str, fix: str) -> None:
        super().__init__(needed, found, fix)


def _is_bounded(action: ArraySpec) -> bool:
    return all(abs(bound) < NO_LIMIT for bound in (*action.low, *action.high))


def require_bounded_actions(spec: Spec) -> None:
    if spec.action.discrete:
        counts = {"dqn": math.prod(spec.action.choices), "ppo": sum(spec.action.choices)}
        fitting = " or ".join(name for name, count in counts.items() if count <= MAX_ACTIONS)
        fix = f"Use {fitting}, or make" if fitting else "Make"
        raise UnsupportedSpace("continuous actions", spec.action_space, f"{fix} the actions a float Box.")
    if not _is_bounded(spec.action):
        raise UnsupportedSpace("bounded actions", spec.action_space, "Give the action space finite limits, or use ppo.")


def _require_discrete_actions(spec: Spec) -> None:
    if not spec.action.discrete:
        fix = "Use sac, td3, ddpg, drqv2 or ppo." if _is_bounded(spec.action) else "Use ppo."
        raise UnsupportedSpace("discrete actions", spec.action_space, fix)
    if math.prod(spec.action.choices) > MAX_ACTIONS:
        fix = "Offer fewer, or use ppo." if sum(spec.action.choices) <= MAX_ACTIONS else TOO_MANY_CHOICES
        raise UnsupportedSpace(f"at most {MAX_ACTIONS:,} different actions", spec.action_space, fix)


def allowed_choices(spec: Spec, obs: TensorDict) -> Tensor | None:
    """Returns the action mask of a stack's newest observation, [B, choices of all parts], or None if there is none."""
    if not spec.action.discrete or MASK_COLUMN not in obs:
        return None
    mask = obs[MASK_COLUMN]
    return mask.reshape(mask.shape[0], spec.stack, -1)[:, -1] != 0


class ActionIndex(nn.Module):
    """Converts between the environment's discrete actions and the indices from 0 that networks work with.

    If an action has several parts, every combination of them gets an index.
    """

    low: Tensor
    choices: Tensor
    strides: Tensor
    places: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        _require_discrete_actions(spec)
        action = spec.action
        choices = action.choices
        self.count = math.prod(choices)
        self._shape = action.shape
        self._dtype: torch.dtype = getattr(torch, action.dtype)
        self.register_buffer("low", torch.tensor(action.low, dtype=torch.float64).long())
        self.register_buffer("choices", torch.tensor(choices))
        self.register_buffer("strides", torch.tensor([math.prod(choices[part + 1 :]) for part in range(action.size)]))
        parts = torch.arange(self.count)[:, None] // self.strides % self.choices
        self.register_buffer("places", parts + self.choices.cumsum(0) - self.choices, persistent=False)
        self._spec = spec

    def allowed(self, obs: TensorDict) -> Tensor | None:
        """Returns the action mask by index, [B, count], or None if the environment has none."""
        choices = allowed_choices(self._spec, obs)
        return None if choices is None else choices[:, self.places].all(dim=2)

    def to_env(self, index: Tensor) -> Tensor:
        parts = index[:, None] if len(self.choices) == 1 else index[:, None] // self.strides % self.choices
        return (self.low + parts).to(self._dtype).reshape(-1, *self._shape)

    def to_index(self, action: Tensor) -> Tensor:
        """Accepts any leading axes. The zeros that pad a sequence may not be a valid action, and become the nearest."""
        parts = action.reshape(*action.shape[: action.dim() - len(self._shape)], -1).long() - self.low
        return (parts.clamp(min=0).minimum(self.choices - 1) * self.strides).sum(dim=-1)


class ActionScale(nn.Module):
    """Converts between the environment's continuous actions and the flat actions in [-1, 1] that networks work with.

    It refuses an action space that is discrete or unbounded.
    """

    low: Tensor
    high: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.size = spec.action.size
        self._shape = spec.action.shape
        self._dtype: torch.dtype = getattr(torch, spec.action.dtype)
        self._register_bounds(spec, torch.promote_types(self._dtype, torch.float32))

    def to_env(self, unit: Tensor) -> Tensor:
        """Converts [B, size] to the environment's units, shape and dtype, clipped to its bounds."""
        return self._unscale(unit).clamp(self.low, self.high).to(self._dtype).reshape(-1, *self._shape)

    def to_unit(self, action: Tensor) -> Tensor:
        """Converts a batch of the environment's actions to [B, size]."""
        return self._scale(action.reshape(len(action), -1)).float()

    def _register_bounds(self, spec: Spec, dtype: torch.dtype) -> None:
        require_bounded_actions(spec)
        self.register_buffer("low", torch.tensor(spec.action.low, dtype=dtype))
        self.register_buffer("high", torch.tensor(spec.action.high, dtype=dtype))

    def _scale(self, action: Tensor) -> Tensor:
        span = (self.high - self.low).clamp(min=1e-30)  # a dimension may have low == high
        return 2 * (action - self.low) / span - 1

    def _unscale(self, unit: Tensor) -> Tensor:
        return torch.lerp(self.low, self.high, (unit.to(self.low.dtype) + 1) / 2)


class UnboundedActionScale(ActionScale):
    """An `ActionScale` that also accepts unbounded dimensions, and leaves those unscaled.

    It adds nothing to the state dict. Its formulas round differently from the base class's, so swapping one for the
    other changes what a seed trains.
    """

    centre: Tensor
    radius: Tensor

    def _register_bounds(self, spec: Spec, dtype: torch.dtype) -> None:
        low, high = np.clip(spec.action.low, -NO_LIMIT, None), np.clip(spec.action.high, None, NO_LIMIT)
        bounded = (low > -NO_LIMIT) & (high < NO_LIMIT)
        centre, radius = np.where(bounded, (low + high) / 2, 0), np.where(bounded, (high - low) / 2, 1).clip(1e-30)
        for name, values in {"low": low, "high": high, "centre": centre, "radius": radius}.items():
            self.register_buffer(name, torch.tensor(values, dtype=dtype), persistent=False)

    def _scale(self, action: Tensor) -> Tensor:
        return (action - self.centre) / self.radius

    def _unscale(self, unit: Tensor) -> Tensor:
        return self.centre + self.radius * unit
