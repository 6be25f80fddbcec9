"""What a runtime needs from the roles that it steps."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from volery.common.messages import Report

RoleName = Literal["learner", "shard", "actor", "evaluator"]
Clock = Callable[[], float]

INCARNATIONS_PER_EPOCH = 1_000_000
"""Every start of a role gets a higher incarnation; each resume moves on to the next multiple of this."""


@dataclass(frozen=True)
class Waiting:
    on: Literal["actors", "learner", "replay", "supervisor"]
    until: Future[Any] | None = None
    """Set if there is a reply to wait for, rather than news from the store."""


class Finished(Exception):
    """Raised by a role that was dismissed or replaced, to end its process."""


class Role(Protocol):
    """Never sleeps, blocks or starts a thread, so the same object runs alone in a process or in turn with others."""

    def step(self) -> Waiting | None:
        """Do a bounded piece of work, or say for whom the role is waiting."""

    def report(self) -> Report: ...

    def close(self) -> None: ...
