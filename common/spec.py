"""What an environment's observations and actions look like, without Gymnasium."""

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volery.common.picture import Picture
from volery.common.settings import Record

Array = NDArray[Any]
Columns = dict[str, Array]
"""Named arrays that share their first axis."""


class Field(Record):
    """One array: a leaf of the observation, the action, or another column."""

    shape: tuple[int, ...] = ()
    dtype: str
    path: tuple[str | int, ...] = ()
    """The keys that lead to this leaf in a nested observation."""
    discrete: bool = False
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    """Inclusive bounds, flattened. Only actions and discrete observations have them."""
    picture: Picture | None = None
    """Set for an image."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def colour(self) -> bool:
        return self.picture is not None and self.picture.colour

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def problem(self, value: Array) -> str | None:
        """Why a value, or a batch of them, cannot be used. A Box's bounds are often loose, so they are not checked."""
        if value.dtype.kind == "f":
            return None if np.count_nonzero(np.isfinite(value)) == value.size else "holds a NaN or an infinity"
        if self.discrete and ((flat := value.reshape(-1, self.size)) < self.low).any() | (flat > self.high).any():
            return "is outside its space"
        return None

    def stored(self, raw: Any) -> Array:
        return self.picture.convert(raw, self.shape) if self.picture else np.array(raw, self.dtype)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Uniformly, within the bounds."""
        low, high, size = np.array(self.low), np.array(self.high), (count, self.size)
        drawn = rng.integers(low, high, size, endpoint=True) if self.discrete else rng.uniform(low, high, size)
        return drawn.astype(self.dtype).reshape(count, *self.shape)

    def zeros(self, count: int) -> Array:
        return np.zeros((count, *self.shape), self.dtype)


class Spec(Record):
    observation: dict[str, Field]
    """The leaves by column name: `obs` for a plain space, `obs/arm/angle` inside a nested one."""
    action: Field
    action_space: str
    """As Gymnasium prints it, for messages."""
    stack: int = 1
    """The latest observations that a policy sees at once."""

    @property
    def images(self) -> dict[str, Field]:
        return {name: leaf for name, leaf in self.observation.items() if leaf.picture}

    def matches(self, other: "Spec") -> bool:
        return (self.observation, self.action, self.stack) == (other.observation, other.action, other.stack)

    @np.errstate(over="ignore")  # too large for float32 becomes infinite, which callers look for
    def leaves(self, observation: Any) -> Columns:
        """Copy an observation, or a batch of them, into columns as they are stored."""
        return {
            name: field.stored(functools.reduce(operator.getitem, field.path, observation))
            for name, field in self.observation.items()
        }
