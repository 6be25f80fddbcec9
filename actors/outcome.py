"""What a step of several environments gives, and the checks that keep bad numbers out of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from volery.actors import info as infos
from volery.common.spec import Array, Columns, Spec, as_array


class BadNumber(Exception):
    pass


@dataclass
class Outcome:
    """What one call did to each environment. Arrays are [envs, ...]."""

    stepped: Array
    """False where the call was spent on a reset, or the result was bad. The next four mean nothing there."""
    reward: Array
    terminated: Array
    truncated: Array
    reached: Columns
    """The observation that the action led to: at an episode's end, its true last one."""
    began: Array
    """Where a new episode has begun."""
    obs: Columns
    """What to act on next."""
    problems: dict[int, str] = field(default_factory=dict)
    lost_life: Array | bool = False
    """Where `terminated` and `began` are set for learning alone, and the game goes on."""
    info: list[infos.Entry] = field(default_factory=list)


class Envs(Protocol):
    count: int

    def reset(self, seeds: list[int]) -> Outcome: ...

    def step(self, actions: Array) -> Outcome: ...

    def close(self) -> None: ...


def blank(spec: Spec, count: int) -> Outcome:
    stepped, terminated, truncated, began = (np.zeros(count, bool) for _ in range(4))
    obs = {name: leaf.zeros(count) for name, leaf in spec.observation.items()}
    return Outcome(stepped, np.zeros(count), terminated, truncated, obs, began, obs)


def checked_obs(spec: Spec, observation: Any, batch: tuple[int, ...] = ()) -> Columns:
    """A copy of the observation, as environments may write the next one into the same array."""
    try:
        leaves = spec.leaves(observation)
    except (LookupError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise BadNumber(f"obs does not fit its space ({type(error).__name__}: {error})") from error
    for name, value in leaves.items():
        leaf = spec.observation[name]
        if value.shape != batch + leaf.shape:
            raise BadNumber(f"{name} has the shape {value.shape}, not {batch + leaf.shape}")
        if problem := leaf.problem(value):
            raise BadNumber(f"{name} {problem}")
    return leaves


def checked_reward(reward: Any) -> float:
    try:
        value = float(reward if isinstance(reward, float) else as_array(reward).item())
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadNumber(f"reward is not one number, but {reward!r}") from error
    if not math.isfinite(value) or abs(value) > infos.LARGEST_REWARD:
        raise BadNumber(f"reward is {value}")
    return value


def checked_flags(name: str, flags: Any) -> Array:
    """`terminated` or `truncated`, of one environment or of many."""
    array = as_array(flags)
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise BadNumber(f"{name} is nan")
    return array.astype(bool)


def checked_info(entries: Iterator[infos.Entry]) -> list[infos.Entry]:
    try:
        return list(entries)
    except ValueError as error:
        raise BadNumber(str(error)) from error


def checked_rewards(rewards: Any) -> Array:
    is_plain = isinstance(rewards, np.ndarray) and rewards.ndim == 1 and rewards.dtype.kind == "f"
    if is_plain and abs(rewards).max() <= infos.LARGEST_REWARD:  # which a NaN is not
        return np.array(rewards, float)
    return np.array([checked_reward(value) for value in rewards])
