"""What the supervisor needs from a runtime, and how often both poll the store."""

import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol, Self

from pydantic import JsonValue

from volery.common.errors import RunFailed, UserError, summarize_error
from volery.common.replay import Shard
from volery.common.roles import RoleFinished, RoleName
from volery.common.storage import ClaimLost, Storage
from volery.common.store import Store
from volery.common.user_code import UserCodeExited
from volery.replay_server.config import ShardLayout
from volery.runs.folder import RunFolder

if TYPE_CHECKING:
    from volery.config.experiment import Experiment


HEARTBEAT_SECONDS = 0.25
MAX_POLL_SECONDS = 0.15
_MIN_DELAY_SECONDS = 0.001

RestartCause = Literal["error", "non_finite", "died", "hung", "node_lost", "displaced"]
"""Why a role is restarted."""


class RuntimeDied(RunFailed):
    """The runtime itself has failed, so no role can run any more."""


@dataclass(frozen=True)
class Job:
    """What every role is started with."""

    role: RoleName
    index: int
    incarnation: int
    folder: RunFolder

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"


@dataclass(frozen=True)
class RoleJob(Job):
    """All that an actor, the learner or the evaluator is started with."""

    experiment: "Experiment"
    checkpoint: Storage | None = None
    checkpoint_steps: int = 0
    env_values: Mapping[str, JsonValue] = field(default_factory=dict)
    """The attributes to set in new training envs."""


@dataclass(frozen=True)
class ShardJob(Job):
    """All that a shard is started with. It leaves out the experiment, whose classes would make it import torch."""

    layout: ShardLayout
    seed: int
    log: Storage | None
    priorities: Storage | None
    min_incarnation: int


def saves_in_background(experiment: "Experiment", folder: RunFolder) -> bool:
    """Whether training goes on while a checkpoint is written."""
    return folder.storage.is_remote and not experiment.config.is_deterministic


@dataclass(frozen=True)
class ExitStatus:
    """Why a role's process has ended. With the kind `fatal`, a restart would not help."""

    kind: RestartCause | Literal["finished", "fatal"]
    summary: str = ""
    detail: str = ""

    @classmethod
    def from_error(cls, error: Exception | SystemExit) -> Self:
        if isinstance(error, RoleFinished):
            return cls("finished", "it ended by itself")
        if isinstance(error, UserCodeExited):  # a crash like any other
            return cls("error", str(error).partition("\n")[0], "".join(traceback.format_exception(error)))
        # A shard whose log was deleted starts a new one. If the run's claim is lost, the supervisor knows that itself.
        if isinstance(error, RunFailed | UserError) and not isinstance(error, ClaimLost):
            return cls("fatal", str(error))
        kind: RestartCause = "non_finite" if isinstance(error, FloatingPointError) else "error"
        return cls(kind, summarize_error(error), "".join(traceback.format_exception(error)))


@dataclass(frozen=True)
class ProcessLocation:
    """Where a role runs."""

    host: str
    pid: int


class Process(Protocol):
    """The supervisor's handle on one incarnation of a role."""

    location: ProcessLocation | None
    """None until it has been placed on a node."""

    def poll(self) -> ExitStatus | None: ...

    def last_output(self) -> str: ...

    def kill(self) -> None: ...


class Runtime(Protocol):
    """Starts roles and connects them: in turn in one process, or on Ray."""

    store: Store

    def launch(self, job: RoleJob | ShardJob) -> Process: ...

    def connect(self, index: int, incarnation: int) -> Shard: ...

    def advance(self, seconds: float) -> None:
        """Lets the roles work: inline by giving each a turn, and on Ray by sleeping this long."""

    def close(self) -> None:
        """Discards what the store holds."""


class Backoff:
    """The delay between two polls of the store: a fraction of the usual wait.

    A poll costs a millisecond of CPU, so slow runs poll seldom and fast ones often.
    """

    def __init__(self, max_seconds: float, takes_turns: bool = False) -> None:
        """If the roles take turns, the whole run stands still while one of them is late, so they poll more often."""
        self._max_seconds = max_seconds
        self._polls_per_wait = 16 if takes_turns else 4
        self._usual_wait = 0.0
        self._waiting_since: float | None = None

    def reset(self) -> None:
        """Call when the wait is over."""
        if self._waiting_since is not None:
            waited = min(time.monotonic() - self._waiting_since, self._polls_per_wait * self._max_seconds)
            self._usual_wait, self._waiting_since = (self._usual_wait + waited) / 2, None

    def next_delay(self) -> float:
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
        wait = max(self._usual_wait, time.monotonic() - self._waiting_since)
        return min(self._max_seconds, max(_MIN_DELAY_SECONDS, wait / self._polls_per_wait))
