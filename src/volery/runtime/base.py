"""What the supervisor needs from a runtime."""

import traceback
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, Self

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


RestartCause = Literal["error", "non_finite", "died", "hung", "node_lost", "displaced"]
"""Why a role is replaced."""


class RuntimeDied(RunFailed):
    """No role can run any more."""


@dataclass(frozen=True)
class Job:
    role: RoleName
    index: int
    incarnation: int
    folder: RunFolder

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"


@dataclass(frozen=True)
class RoleJob(Job):
    experiment: "Experiment"
    checkpoint: Storage | None = None


@dataclass(frozen=True)
class ShardJob(Job):
    """Without the experiment, whose classes would make a shard import torch."""

    layout: ShardLayout
    seed: int
    log: Storage | None
    priorities: Storage | None
    min_incarnation: int


@dataclass(frozen=True)
class ExitStatus:
    """Why a role's process is over."""

    kind: RestartCause | Literal["finished", "fatal"]
    summary: str = ""
    detail: str = ""

    @classmethod
    def of(cls, error: Exception | SystemExit) -> Self:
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
class Location:
    host: str
    pid: int


class Process(Protocol):
    location: Location | None
    """None while it waits for a place."""

    def poll(self) -> ExitStatus | None: ...

    def last_output(self) -> str: ...

    def kill(self) -> None: ...


class Runtime(Protocol):
    store: Store

    def launch(self, job: RoleJob | ShardJob) -> Process: ...

    def connect(self, index: int, incarnation: int) -> Shard: ...

    def advance(self, seconds: float) -> None:
        """Let the roles work, for about this long if they do so by themselves."""

    def close(self) -> None:
        """Discard what the store holds."""
