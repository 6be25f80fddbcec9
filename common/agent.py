"""The interface through which actors use a policy, and the weights that the learner publishes for it."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from volery.common import wire
from volery.common.messages import Version, weights_key
from volery.common.spec import Array, ArraySpec, Columns, random_actions
from volery.common.store import StoreClient


@dataclass(frozen=True)
class Explore:
    """What a policy needs to explore. In evaluation it gets None instead, and acts deterministically."""

    rng: np.random.Generator
    env_steps: int
    """The env steps of the whole run so far, for exploration schedules."""
    slot: int
    """The index of the actor."""


class Controller(Protocol):
    """Anything that chooses actions for a batch of environments."""

    def act(self, obs: Columns, first: Array, explore: Explore | None) -> Array:
        """Returns actions in the environment's units, [envs, ...]. `first` marks the envs whose episode just began."""


class Agent(Controller, Protocol):
    """A policy together with its state for each environment."""

    extras: Columns
    """Extra columns that the policy returned with its latest actions, to be stored with them."""

    def load(self, tensors: Columns) -> None: ...

    def with_own_state(self) -> Self:
        """Returns an agent for other environments, which shares this one's weights."""

    def observe(self, obs: Columns, first: Array) -> None:
        """Updates the state without acting. Call it instead of `act` when the action is chosen elsewhere."""


def training_actions(
    agent: Agent, action: ArraySpec, obs: Columns, first: Array, explore: Explore, is_warmup: bool
) -> Array:
    """The warm-up's actions are random, but the policy's memory still sees each observation."""
    if not is_warmup:
        return agent.act(obs, first, explore)
    agent.observe(obs, first)
    return random_actions(action, obs, explore.rng)


@dataclass(frozen=True)
class Weights:
    """One version of the policy's parameters, as the learner publishes them."""

    version: Version
    tensors: Columns

    @property
    def updates(self) -> int:
        return self.version[1]

    def encode(self) -> bytes:
        return wire.encode(self.version, self.tensors)

    @classmethod
    def fetch(cls, store: StoreClient, version: Version) -> Self | None:
        """Returns that version or a later one, or None until a sync of the store client has fetched it."""
        data = store.fetch(weights_key(version[0]))
        if data is None:
            return None
        (incarnation, updates), tensors = wire.decode(data, header_size=2)
        return cls((incarnation, updates), tensors) if (incarnation, updates) >= version else None
