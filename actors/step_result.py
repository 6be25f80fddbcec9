"""The result of stepping several environments, and the checks that keep invalid values out of it."""

import math
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from volery.actors.info import MAX_REWARD
from volery.common.errors import UserError
from volery.common.spec import Array, Columns, Spec, as_array, get_leaf

# The thresholds of `PrecisionCheck`.
_CHECKED_OBSERVATIONS = 100
_MIN_MAGNITUDE = 1e4  # smaller values that hardly move are more often a solver's jitter
_FLOAT64_NOISE = 1e-11  # relative to the value: what float64 arithmetic leaves on a constant
_MAX_ROUNDING_ERROR = 0.25  # relative to the standard deviation

_CONVERSION_ERRORS = LookupError, TypeError, ValueError, OverflowError, RuntimeError

Problems = dict[int, str]
"""For each env that returned an invalid value, what was wrong with it."""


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
    problems: Problems = field(default_factory=dict)
    lost_life: Array | bool = False
    """True where a lost life set `terminated` and `is_first` for learning only, and the game goes on."""
    info: Columns = field(default_factory=dict)
    """The numbers read from each env's info, by key. NaN where an env gave none."""
    is_partial: Array | bool = False
    """True where `is_first` is, but the env was not reset: it has only recovered from an invalid value."""
    lacks_final_obs: Array | None = None
    """True where a time limit ended an episode and the env gave no final observation."""
    is_uneventful: bool = False
    """A shortcut. If true, every env stepped, and no episode ended or began."""
    per_env: "StepResult | None" = None
    """If the rows are agents that share environments, the result for each of those. Episodes are counted by it."""

    @property
    def stored(self) -> Array:
        """The steps that are learned from. A time limit has to bootstrap from the final observation."""
        return self.stepped if self.lacks_final_obs is None else self.stepped & ~self.lacks_final_obs


class BatchedEnvs(Protocol):
    """Several environments that are stepped together, and that reset themselves."""

    count: int

    def reset(self, seeds: list[int]) -> StepResult: ...

    def step(self, actions: Array) -> StepResult: ...

    def close(self) -> None: ...


def empty_result(spec: Spec, count: int) -> StepResult:
    flags, obs = np.zeros((4, count), bool), {name: leaf.zeros(count) for name, leaf in spec.observation.items()}
    return StepResult(flags[0], np.zeros(count), flags[1], flags[2], obs, flags[3], obs)


def convert_obs(spec: Spec, observation: Any, batch: tuple[int, ...] = ()) -> Columns:
    """Returns a copy of the observation, as an environment may write the next one into the same array."""
    try:
        leaves = spec.leaves(observation)
    except _CONVERSION_ERRORS as error:
        raise InvalidStep(f"obs does not fit its space ({type(error).__name__}: {error})") from error
    for name, value in leaves.items():
        if value.shape != (shape := batch + spec.observation[name].shape):
            raise InvalidStep(f"{name} has the shape {value.shape}, not {shape}")
    return leaves


def obs_problems(spec: Spec, obs: Columns) -> Problems:
    """Checks the values of a converted batch of observations."""
    problems: Problems = {}
    for name, leaf in spec.observation.items():
        if problem := leaf.problem(obs[name]):
            problems = dict.fromkeys(leaf.invalid_rows(obs[name]).tolist(), f"{name} {problem}") | problems
    return problems


def validate_obs(spec: Spec, observation: Any, batch: tuple[int, ...] = ()) -> Columns:
    """Converts an observation, or raises InvalidStep if any part of it is invalid."""
    leaves = convert_obs(spec, observation, batch)
    for name, value in leaves.items():
        if problem := spec.observation[name].problem(value):
            raise InvalidStep(f"{name} {problem}")
    return leaves


def read_obs_batch(spec: Spec, observation: Any, count: int) -> tuple[Columns, Problems]:
    """Converts a vector env's observations, and says which are invalid."""
    try:
        obs = convert_obs(spec, observation, (count,))
    except InvalidStep as problem:
        return _read_obs_one_by_one(spec, observation, count, str(problem))
    return obs, obs_problems(spec, obs)


def _read_obs_one_by_one(spec: Spec, observation: Any, count: int, problem: str) -> tuple[Columns, Problems]:
    """Finds the envs that are to blame for a batch that cannot be converted."""
    obs, problems = {name: leaf.zeros(count) for name, leaf in spec.observation.items()}, {}
    for name, leaf in spec.observation.items():
        try:
            raw = as_array(get_leaf(observation, leaf.path))
        except _CONVERSION_ERRORS:
            raw = None
        if raw is None or raw.shape != (count, *leaf.raw_shape):
            return obs, dict.fromkeys(range(count), problem)
        for env in range(count):
            try:
                with np.errstate(over="ignore", invalid="ignore"):
                    obs[name][env] = leaf.stored(raw[env])
            except _CONVERSION_ERRORS:
                problems[env] = problem
    return obs, obs_problems(spec, obs) | problems


def validate_reward(reward: Any) -> float:
    try:
        value = float(reward if isinstance(reward, float) else as_array(reward).item())
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidStep(f"reward is not one number, but {reward!r}") from error
    if not math.isfinite(value) or abs(value) > MAX_REWARD:
        raise InvalidStep(f"reward is {value}")
    return value


def read_rewards(rewards: Any, count: int) -> tuple[Array, Problems]:
    """Converts a vector env's rewards. The invalid ones become 0."""
    given = as_array(rewards)
    if given.size != count or given.dtype.kind not in "biuf":
        return np.zeros(count), dict.fromkeys(
            range(count), f"reward is not one number for each env, but {rewards!r:.60}"
        )
    values = given.astype(float).ravel()
    if abs(values).max() <= MAX_REWARD:  # false for a NaN
        return values, {}
    is_valid = abs(values) <= MAX_REWARD
    return np.where(is_valid, values, 0), {
        env: f"reward is {values[env]}" for env in np.flatnonzero(~is_valid).tolist()
    }


def read_flags(name: str, flags: Any) -> tuple[Array, Problems]:
    """Converts `terminated` or `truncated`, of one environment or of many. The invalid ones become false."""
    array = as_array(flags).ravel()
    if array.dtype.kind != "f":
        return array.astype(bool), {}
    return np.nan_to_num(array) != 0, dict.fromkeys(np.flatnonzero(np.isnan(array)).tolist(), f"{name} is nan")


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
        """Takes an observation that fits its space, or a batch of them. Only the first hundred are checked."""
        for name in tuple(self._seen):
            leaf = self._spec.observation[name]
            raw = as_array(get_leaf(observation, leaf.path))
            rows = raw.reshape(-1, leaf.size).astype(float)
            self._seen[name].append(rows[(abs(rows) <= np.finfo(np.float32).max).all(axis=1)])
            if raw.dtype == leaf.dtype:
                del self._seen[name]
            elif sum(map(len, self._seen[name])) >= _CHECKED_OBSERVATIONS:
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
