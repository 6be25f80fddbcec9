"""What every role has: the protocol by which a runtime steps it, an incarnation number, and random streams."""

import zlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from volery.common.messages import RoleReport

RoleName = Literal["learner", "shard", "actor", "evaluator"]
Clock = Callable[[], float]

INCARNATIONS_PER_EPOCH = 1_000_000
"""Every start of a role gets a higher incarnation; each resume moves on to the next multiple of this."""


@dataclass(frozen=True)
class Waiting:
    on: Literal["actors", "learner", "replay", "supervisor"]
    until: Future[Any] | None = None
    """Set if there is a reply to wait for, rather than news from the store."""


class RoleFinished(Exception):
    """Raised by a role that was dismissed or replaced, to end its process."""


class Role(Protocol):
    """Never sleeps, blocks or starts a thread, so the same object runs alone in a process or in turn with others."""

    def step(self) -> Waiting | None:
        """Do a bounded piece of work, or say for whom the role is waiting."""

    def report(self) -> RoleReport: ...

    def close(self) -> None: ...


def seeded_rng(seed: int, purpose: str, incarnation: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), incarnation])
