"""The result of stepping several environments, and the checks that keep invalid values out of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from volery.actors.info import MAX_REWARD, InfoEntry
from volery.common.errors import UserError
from volery.common.spec import Array, Columns, Spec, as_array, get_leaf

# The thresholds of `PrecisionCheck`.
_CHECKED_OBSERVATIONS = 100
_MIN_MAGNITUDE = 1e4  # smaller values that hardly move are more often a solver's jitter
_FLOAT64_NOISE = 1e-11  # relative to the value: what float64 arithmetic leaves on a constant
_MAX_ROUNDING_ERROR = 0.25  # relative to the standard deviation


class InvalidStep(Exception):
    """An environment returned an invalid value: a NaN, an infinity, or an observation that does not fit its space."""


@dataclass
class StepResult:
    """What one call did to each environment. Arrays are [envs, ...]."""

    stepped: Array
    """False where the call only reset the env, or the step was invalid. The next four fields mean nothing there."""
    reward: Array
    terminated: Array
    truncated: Array
    final_obs: Columns
    """The observation that the action led to. At an episode's end it is the final one, from before the reset."""
    is_first: Array
    """True where a new episode has begun."""
    obs: Columns
    """The observation to act on next."""
    problems: dict[int, str] = field(default_factory=dict)
    """For each env that returned an invalid value, what was wrong with it."""
    lost_life: Array | bool = False
    """True where a lost life set `terminated` and `is_first` for learning only, and the game goes on."""
    info: list[InfoEntry] = field(default_factory=list)


class BatchedEnvs(Protocol):
    """Several environments that are stepped together, and that reset themselves."""

    count: int

    def reset(self, seeds: list[int]) -> StepResult: ...

    def step(self, actions: Array) -> StepResult: ...

    def close(self) -> None: ...


def empty_result(spec: Spec, count: int) -> StepResult:
    stepped, terminated, truncated, is_first = (np.zeros(count, bool) for _ in range(4))
    obs = {name: leaf.zeros(count) for name, leaf in spec.observation.items()}
    return StepResult(stepped, np.zeros(count), terminated, truncated, obs, is_first, obs)


def validate_obs(spec: Spec, observation: Any, batch: tuple[int, ...] = ()) -> Columns:
    """Returns a copy of the observation, as an environment may write the next one into the same array."""
    try:
        leaves = spec.leaves(observation)
    except (LookupError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InvalidStep(f"obs does not fit its space ({type(error).__name__}: {error})") from error
    for name, value in leaves.items():
        leaf = spec.observation[name]
        if value.shape != batch + leaf.shape:
            raise InvalidStep(f"{name} has the shape {value.shape}, not {batch + leaf.shape}")
        if problem := leaf.problem(value):
            raise InvalidStep(f"{name} {problem}")
    return leaves


def validate_reward(reward: Any) -> float:
    try:
        value = float(reward if isinstance(reward, float) else as_array(reward).item())
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidStep(f"reward is not one number, but {reward!r}") from error
    if not math.isfinite(value) or abs(value) > MAX_REWARD:
        raise InvalidStep(f"reward is {value}")
    return value


def validate_flags(name: str, flags: Any) -> Array:
    """Validates `terminated` or `truncated`, of one environment or of many."""
    array = as_array(flags)
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise InvalidStep(f"{name} is nan")
    return array.astype(bool)


def validate_info(entries: Iterator[InfoEntry]) -> list[InfoEntry]:
    try:
        return list(entries)
    except ValueError as error:
        raise InvalidStep(str(error)) from error


def validate_rewards(rewards: Any) -> Array:
    is_float_vector = isinstance(rewards, np.ndarray) and rewards.ndim == 1 and rewards.dtype.kind == "f"
    if is_float_vector and abs(rewards).max() <= MAX_REWARD:  # false for a NaN
        return np.array(rewards, float)
    return np.array([validate_reward(value) for value in rewards])


class PrecisionCheck:
    """Raises UserError if storing an observation as float32 would round away its variation.

    A Box is float32 unless it says otherwise, and environments often return float64 all the same.
    """

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._seen: dict[str, list[Array]] = {
            name: [] for name, leaf in spec.observation.items() if leaf.dtype == "float32" and not leaf.raw_dtype
        }

    def add(self, observation: Any) -> None:
        """Takes a valid observation, or a batch of them. Only the first hundred are checked."""
        for name in tuple(self._seen):
            leaf = self._spec.observation[name]
            raw = as_array(get_leaf(observation, leaf.path))
            self._seen[name].append(raw.reshape(-1, leaf.size).astype(float))
            if raw.dtype == leaf.dtype or sum(map(len, self._seen[name])) >= _CHECKED_OBSERVATIONS:
                _refuse_lost_precision(name, np.concatenate(self._seen.pop(name)))


def _refuse_lost_precision(name: str, values: Array) -> None:
    magnitude, std = np.abs(values).mean(axis=0), values.std(axis=0)
    error = (values.astype(np.float32) - values).std(axis=0)
    if (
        lost := (magnitude > _MIN_MAGNITUDE) & (std > _FLOAT64_NOISE * magnitude) & (error > _MAX_ROUNDING_ERROR * std)
    ).any():
        index = int(lost.argmax())
        raise UserError(
            f"{name} varies by {std[index]:.2g} around {values[:, index].mean():,.0f} at index {index}, which float32, "
            "the dtype of its space, rounds away.\nGive that Box dtype=np.float64."
        )
