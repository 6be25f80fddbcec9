"""What every role has: the protocol by which a runtime steps it, an incarnation number, and random streams."""

import zlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from volery.common.messages import RoleReport

RoleName = Literal["learner", "shard", "actor", "evaluator", "gateway"]
Clock = Callable[[], float]

INCARNATIONS_PER_EPOCH = 1_000_000
"""Every start of a role gets a higher incarnation; each resume moves on to the next multiple of this."""
DEFAULT_START_SECONDS = 600.0


@dataclass(frozen=True)
class Waiting:
    """What a role's `step` returns when it has no work to do yet."""

    on: Literal["actors", "learner", "replay", "supervisor", "clients"]
    until: Future[Any] | None = None
    """The reply that the role is waiting for. None if it is waiting for a change in the store."""


class RoleFinished(Exception):
    """Raised by a role that was asked to stop or was replaced, to end its process."""


class Role(Protocol):
    """A part of a run, such as an actor or the learner, that a runtime drives by calling `step`.

    A role never sleeps, blocks or starts a thread, so it can run alone in a process or take turns with others.
    """

    def step(self) -> Waiting | None:
        """Does a bounded piece of work, or returns what the role is waiting for."""

    def report(self) -> RoleReport: ...

    def close(self) -> None: ...


def seeded_rng(seed: int, purpose: str, incarnation: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), incarnation])
