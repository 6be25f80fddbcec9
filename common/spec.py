"""An environment's observations, actions and action masks, described without Gymnasium."""

import enum
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from volery.common.errors import UserError, did_you_mean
from volery.common.image import ImageSpec
from volery.common.settings import JsonModel

NO_LIMIT = 1e30
"""A bound beyond this counts as infinite, as some environments use the largest float32 to mean that."""
MAX_MAGNITUDE = 1e38
"""Sensors report "no reading" as the largest float32. One such value swamps the observation statistics for good."""
TOO_LARGE = "holds a number of 1e38 or more, which counts as an infinity"
_ACTION_TOLERANCE = 1e-3  # as a fraction of the range
MASK_KEY = "action_mask"
MASK_COLUMN = f"obs/{MASK_KEY}"
"""The column of the action mask: for each part of the action in turn, a flag for each of its choices."""

T = TypeVar("T")
Array = NDArray[Any]
Columns = dict[str, Array]
"""Named arrays that share their first axis."""


class ArraySpec(JsonModel):
    """The shape, dtype and bounds of one array: a leaf of the observation, the action, or another column."""

    shape: tuple[int, ...] = ()
    dtype: str
    path: tuple[str | int, ...] = ()
    """The keys that lead to this leaf in a nested observation."""
    discrete: bool = False
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    """Inclusive bounds, flattened. Only actions and discrete observations have them."""
    picture: ImageSpec | None = None
    """How the environment's image is converted. None if this is not an image."""
    raw_dtype: str | None = None
    """The dtype that the environment returns, if the array is stored in another."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def choices(self) -> list[int]:
        """The number of choices for each element of a discrete array."""
        return [int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True)]

    @property
    def raw_shape(self) -> tuple[int, ...]:
        return self.picture.raw_shape if self.picture else self.shape

    @property
    def colour(self) -> bool:
        return self.picture is not None and self.picture.colour

    @property
    def kind(self) -> str:
        """The kind of image: colour, grey or depth."""
        return "colour" if self.colour else "grey" if self.dtype == "uint8" else "depth"

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def problem(self, value: Array) -> str | None:
        """Why a value, or a batch of them, cannot be used. A Box's bounds are often loose, so they are not checked."""
        if value.dtype.kind == "f":
            if (largest := float(abs(value).max(initial=0))) < MAX_MAGNITUDE:  # false for a NaN
                return None
            return TOO_LARGE if math.isfinite(largest) else "holds a NaN or an infinity"
        if self.discrete and ((flat := value.reshape(-1, self.size)) < self.low).any() | (flat > self.high).any():
            return "is outside its space"
        return None

    def invalid_rows(self, batch: Array) -> Array:
        """The indices of the values in a batch that have a `problem`."""
        flat = batch.reshape(len(batch), -1)
        if flat.dtype.kind == "f":
            return np.flatnonzero(~(abs(flat).max(axis=1).astype(float) < MAX_MAGNITUDE))
        return np.flatnonzero(((flat < self.low) | (flat > self.high)).any(axis=1))

    def stored(self, raw: Any) -> Array:
        """Returns a copy in the stored form. Raises ValueError rather than wrap or truncate a value to fit an int."""
        given = as_array(raw)
        if given.dtype.kind not in "biufO":
            raise ValueError(f"it holds {given.dtype}, and not real numbers")
        if self.picture:
            return self.picture.convert(given, self.shape, self.dtype)
        value = np.array(given, self.dtype)
        if value.dtype != given.dtype and value.dtype.kind != "f" and (changed := value != given).any():
            raise ValueError(f"it holds {given[changed].flat[0]}, which is not a valid {self.dtype}")
        return value

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Samples `count` values uniformly within the bounds. An unbounded side is limited to near zero."""
        low, high, size = np.array(self.low), np.array(self.high), (count, self.size)
        low = np.where(low > -NO_LIMIT, low, np.minimum(high, 0) - 1)
        high = np.where(high < NO_LIMIT, high, np.maximum(low, 0) + 1)
        drawn = rng.integers(low, high, size, endpoint=True) if self.discrete else rng.uniform(low, high, size)
        return drawn.astype(self.dtype).reshape(count, *self.shape)

    def zeros(self, count: int) -> Array:
        return np.zeros((count, *self.shape), self.dtype)


class Spec(JsonModel):
    """The observations and actions of an environment, as Volery stores them and a policy sees them."""

    observation: dict[str, ArraySpec]
    """The leaves by column name: `obs` for a plain space, `obs/arm/angle` inside a nested one."""
    action: ArraySpec
    action_space: str
    """The action space as Gymnasium prints it, for messages."""
    stack: int = 1
    """The frame stack: how many of the latest observations a policy sees at once."""

    @property
    def images(self) -> dict[str, ArraySpec]:
        return {name: leaf for name, leaf in self.observation.items() if leaf.picture}

    @property
    def raw(self) -> Self:
        """The same, with each leaf as the environment returns it."""
        changes = {
            name: {"shape": leaf.raw_shape, "dtype": leaf.raw_dtype or leaf.dtype, "picture": None, "raw_dtype": None}
            for name, leaf in self.observation.items()
        }
        leaves = {name: leaf.model_copy(update=changes[name]) for name, leaf in self.observation.items()}
        return self.model_copy(update={"observation": leaves})

    @property
    def summary(self) -> str:
        leaves = (f"{name} as {leaf.dtype} {leaf.shape}" for name, leaf in self.raw.observation.items())
        return f"{', '.join(leaves)}, and the actions {self.action_space}"

    def without(self, columns: Collection[str]) -> Self:
        kept = {name: leaf for name, leaf in self.observation.items() if name not in columns}
        return self.model_copy(update={"observation": kept})

    def matches(self, other: "Spec") -> bool:
        """Whether both have the same observations, actions and frame stack, so that a policy for one fits the other."""
        mine, theirs = (
            [(name, leaf.model_dump(exclude={"picture": {"strict"}})) for name, leaf in spec.observation.items()]
            for spec in (self, other)
        )
        return (mine, self.action, self.stack) == (theirs, other.action, other.stack)

    def can_play_in(self, env: "Spec") -> bool:
        """Whether it reads observations of the env's shapes, and chooses only actions that the env has.

        That is all that can be asked of spaces which were taken from data.
        """
        mine, theirs = ({name: leaf.raw_shape for name, leaf in spec.observation.items()} for spec in (self, env))
        action, (low, high) = self.action, action_limits(env.action)
        is_alike = mine.items() <= theirs.items() and (action.shape, action.discrete) == (
            env.action.shape,
            env.action.discrete,
        )
        return is_alike and bool((low <= action.low).all() and (high >= action.high).all())

    def ordered_like(self, other: "Spec") -> Self:
        """Puts the leaves in `other`'s order, and then the rest. Networks depend on it, and a Dict space built from a
        set has no fixed one."""
        if not self.observation.keys() >= other.observation.keys():
            return self
        return self.model_copy(update={"observation": dict.fromkeys(other.observation) | self.observation})

    def stored_like(self, other: "Spec") -> Self:
        """Adopts the order and dtypes of a run that was started with `other`. Format 1 stored float64 as float32."""
        spec = self.ordered_like(other)
        rounded = {
            name: leaf
            for name, leaf in other.observation.items()
            if leaf.model_copy(update={"dtype": leaf.raw_dtype, "raw_dtype": None}) == spec.observation.get(name)
        }
        return spec.model_copy(update={"observation": spec.observation | rounded})

    @np.errstate(over="ignore", invalid="ignore")  # too large for float32 becomes infinite, which callers look for
    def leaves(self, observation: Any) -> Columns:
        """Copy an observation, or a batch of them, into columns as they are stored."""
        columns = {}
        for name, field in self.observation.items():
            try:
                columns[name] = field.stored(get_leaf(observation, field.path))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from error
        return columns


def as_array(value: Any) -> Array:
    """Like `np.asarray`, but also for torch tensors (with a gradient, on a GPU or in bf16) and lists of them."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return np.asarray(value.float() if value.is_floating_point() and value.element_size() < 4 else value)
    if isinstance(value, list | tuple) and any(hasattr(part, "detach") for part in value):
        return np.asarray([as_array(part) for part in value])
    return np.asarray(value)


def action_limits(action: ArraySpec) -> tuple[Array, Array]:
    """An action's bounds, flattened, and widened by what a rounding error may add."""
    low, high = np.array(action.low), np.array(action.high)
    slack = _ACTION_TOLERANCE * np.minimum(high - low, 1e3 * np.maximum(1, np.minimum(abs(low), abs(high))))
    return (low, high) if action.discrete else (low - slack, high + slack)


def is_valid_action(action: ArraySpec, flat: Array) -> Array:
    """For each element of one flattened action or several, whether it is finite and within `action_limits`."""
    low, high = action_limits(action)
    return np.isfinite(flat) & (low <= flat) & (flat <= high)


def validate_action(action: ArraySpec, raw: Any, name: str) -> Array:
    """Returns a copy of an action that somebody else chose, as it is stored. Raises ValueError if it is invalid."""
    try:
        given = as_array(raw)
        if given.dtype == bool and not (action.discrete and given.shape and given.shape == action.shape):
            raise ValueError("it holds true or false")
        value = action.stored(given).reshape(action.shape)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{name} is not an action of the shape {action.shape}: {error}") from error
    flat = value.ravel()
    if len(invalid := np.flatnonzero(~is_valid_action(action, flat))):
        bounds = f"{action.low[invalid[0]]:g} to {action.high[invalid[0]]:g}"
        raise ValueError(f"{name} holds {flat[invalid[0]]:g}, but actions go from {bounds}")
    return value


def normalize_dict_key(key: Any) -> str | int | None:
    """A key of a Dict space as it is stored, or None if it cannot be stored."""
    if isinstance(key, enum.Enum):
        return key.name if (value := normalize_dict_key(key.value)) is None else value
    return str(key) if isinstance(key, str) else int(key) if isinstance(key, numbers.Integral) else None


def get_leaf(observation: Any, path: tuple[str | int, ...]) -> Any:
    for key in path:
        try:
            observation = observation[key]
        except KeyError:
            observation = {normalize_dict_key(raw_key): part for raw_key, part in observation.items()}[key]
    return observation


def keys_to_columns(by_key: Mapping[str, T], columns: Collection[str], setting: str) -> dict[str, T]:
    """Re-keys a setting by column. Users name a part of an observation by its keys (`arm/camera`), or by its column."""
    keys = {column.removeprefix("obs/"): column for column in columns}
    for key in by_key:
        if key not in keys and key not in columns:
            raise UserError(f"{setting} names {key}, but it can name only {', '.join(keys)}.{did_you_mean(key, keys)}")
    return {keys.get(key, key): value for key, value in by_key.items()}


def random_actions(action: ArraySpec, obs: Columns, rng: np.random.Generator) -> Array:
    """Samples an action for each observation, uniformly among those that its mask allows."""
    count = len(next(iter(obs.values())))
    if not action.discrete or MASK_COLUMN not in obs:
        return action.draw(count, rng)
    allowed = obs[MASK_COLUMN].reshape(count, sum(action.choices)) != 0
    parts = np.split(allowed + rng.random(allowed.shape), np.cumsum(action.choices)[:-1], axis=1)
    chosen: Array = np.stack([part.argmax(axis=1) for part in parts], axis=1) + np.array(action.low)
    return chosen.astype(action.dtype).reshape(count, *action.shape)


def empty_mask_parts(masks: Array, action: ArraySpec) -> Array:
    """[steps, choices]: true throughout each part of the action for which the step's mask allows nothing."""
    starts = np.cumsum(action.choices) - action.choices
    has_choice = np.logical_or.reduceat(masks.reshape(len(masks), -1) != 0, starts, axis=1)
    return np.repeat(~has_choice, action.choices, axis=1)


def mask_allows(masks: Array, action: ArraySpec, actions: Array) -> Array:
    """For each step, whether its mask allows every part of its action."""
    offsets = np.cumsum(action.choices) - action.choices - np.array(action.low, int)
    chosen = actions.reshape(len(actions), action.size).astype(int) + offsets
    return np.asarray(np.take_along_axis(masks.reshape(len(masks), -1), chosen, axis=1).all(axis=1))
