"""Measurements that show why a run is not learning, and that every algorithm gets."""

import math

import torch
from torch import Tensor

from volery.common.spec import NO_LIMIT, ArraySpec
from volery.learner.algorithms.base import Algorithm
from volery.learner.backend.optimizer import Adam

_NEAR_BOUND = 0.005  # of an action's range
_MAX_ACTIONS = 4096


class HealthMeter:
    """Measures the latest update when asked, so that the updates in between cost nothing."""

    def __init__(self, action: ArraySpec, device: torch.device) -> None:
        low, high = (torch.tensor(bounds, device=device) for bounds in (action.low, action.high))
        is_bounded = bool(action.low) and not action.discrete and max(map(abs, action.low + action.high)) < NO_LIMIT
        margin = _NEAR_BOUND * (high - low)
        self._inside = (low + margin, high - margin) if is_bounded else None
        self._max_reward = 0.0
        self.latest: tuple[Tensor, Tensor] | None = None
        """The actions and the rewards of the latest batch."""

    @torch.no_grad()
    def measure(self, algorithm: Algorithm) -> dict[str, float]:
        if self.latest is None:
            return {}
        (actions, rewards), self.latest = self.latest, None
        optimizers = {name: x for name, x in algorithm.named_modules() if isinstance(x, Adam)}
        found: dict[str, Tensor] = {
            f"gradient_norm/{name.removesuffix('optimizer').strip('_.') or 'all'}": optimizer.gradient_norm()
            for name, optimizer in optimizers.items()
        }
        found["max_reward"] = rewards.abs().max()
        if self._inside:
            actions = actions[:_MAX_ACTIONS].reshape(-1, len(self._inside[0]))
            found["saturated_actions"] = ((actions < self._inside[0]) | (actions > self._inside[1])).float().mean()
        values = dict(zip(found, torch.stack([x.float() for x in found.values()]).tolist(), strict=True))
        values["max_reward"] = self._max_reward = max(self._max_reward, values["max_reward"])
        return {name: value for name, value in values.items() if math.isfinite(value)}
