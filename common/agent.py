"""A policy as actors see it, and the weights that reach it."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from volery.common import wire
from volery.common.messages import Version, weights_key
from volery.common.spec import Array, Columns
from volery.common.store import StoreClient


@dataclass(frozen=True)
class Explore:
    rng: np.random.Generator
    env_steps: int
    """Of the whole run, for schedules."""
    slot: int


class Agent(Protocol):
    """A policy together with its state for each environment."""

    extras: Columns
    """What the policy added to its latest actions, to be stored with them."""

    def load(self, tensors: Columns) -> None: ...

    def observe(self, obs: Columns, first: Array) -> None:
        """In place of `act`, for a step whose action is chosen elsewhere."""

    def act(self, obs: Columns, first: Array, explore: Explore | None) -> Array:
        """Actions in the environment's units, [envs, ...]. `first` marks the envs whose episode has just begun."""


@dataclass(frozen=True)
class Weights:
    version: Version
    tensors: Columns

    @property
    def updates(self) -> int:
        return self.version[1]

    def encode(self) -> bytes:
        return wire.encode(self.version, self.tensors)

    @classmethod
    def fetch(cls, board: StoreClient, version: Version) -> Self | None:
        """That version or a later one, once a sync has brought it."""
        data = board.fetch(weights_key(version[0]))
        if data is None:
            return None
        (incarnation, updates), tensors = wire.decode(data, header_size=2)
        return cls((incarnation, updates), tensors) if (incarnation, updates) >= version else None
