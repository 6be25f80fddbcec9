"""What the supervisor and the roles tell one another through the store.

Every key that a role writes holds its incarnation, so nobody reads what a replaced role goes on writing.
"""

import time
from typing import Generic, Self, TypeVar

from volery.common import machine
from volery.common.metrics import EpisodeStats
from volery.common.settings import Record

Version = tuple[int, int]
"""A learner's incarnation and its updates. A restarted learner's weights are newer, though it has fewer updates."""

CONTROL_KEY = "plan"


def quota_key(incarnation: int) -> str:
    return f"grant/{incarnation}"


def heartbeat_key(incarnation: int) -> str:
    return f"heartbeat/{incarnation}"


def weights_key(incarnation: int) -> str:
    return f"weights/{incarnation}"


class EvaluationRequest(Record):
    env_steps: int
    final: bool = False


class VersionRange(Record):
    """The weights with which actors may take steps."""

    oldest: Version | None = None
    """None if no weights may, as while there is no learner."""
    min_updates: int = 0
    """A step that was already taken by weights with fewer updates is not counted."""
    max_updates: int | None = None

    def __contains__(self, version: Version) -> bool:
        is_too_new = self.max_updates is not None and version[1] > self.max_updates
        return self.oldest is not None and version >= self.oldest and version[1] >= self.min_updates and not is_too_new


class ControlState(Record):
    """The state of the run, for everybody."""

    shards: tuple[int | None, ...]
    env_steps: int = 0
    warmup_steps: int = 0
    """The setting, plus the steps that went into refilling lost replay."""
    chunk_steps: int = 1
    learner: int = 0
    weights: Version | None = None
    required_weights: VersionRange = VersionRange()
    halted: bool = False
    checkpoint: str | None = None
    evaluation: EvaluationRequest | None = None


class StepQuota(Record):
    """One actor's part of the step allowance, counted from its start. The evaluator's only dismisses it."""

    steps: int = 0
    random_steps: int = 0
    stop_requested: bool = False
    stop_now: bool = False
    """It is to close its environments now, whatever it has not delivered."""


class RoleReport(Record):
    progress: int
    """Rises when the role achieves something. A fault counts as a repeat if this did not."""


class ActorReport(RoleReport):
    acknowledged: int
    acting_updates: int | None
    """The updates in the weights that took its latest step. None for a random one."""
    episodes: int
    recent_episodes: tuple[EpisodeStats, ...]
    bad_steps: int
    last_bad_step: str | None
    info_keys: tuple[str, ...] = ()
    """Of those that are read, the ones that have held a number."""


class LearnerReport(RoleReport):
    updates: int
    has_updated: bool = False
    """Since it started. Its first update compiles."""
    published: int
    starved_at: int | None
    """The run's env steps when updates were due and nothing could be sampled."""
    checkpoint: tuple[str, int] | None
    """The name and updates of the last one written."""
    metrics: dict[str, float]


class EvaluationResult(Record):
    request: EvaluationRequest
    env_steps: int
    """The run's, when it began."""
    updates: int
    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    success_rate: float | None = None
    faults: int = 0
    """Episodes that a bad number cut short."""
    cut_off: int = 0
    """Episodes that had not ended at the default limit."""

    @property
    def mean_return(self) -> float | None:
        """None if there were faults. The whole episodes alone would be the ones that went well."""
        return None if self.faults else sum(self.returns) / len(self.returns)


class EvaluatorReport(RoleReport):
    latest: EvaluationResult | None


ReportT = TypeVar("ReportT", bound=RoleReport, covariant=True)


class ResourceUsage(Record):
    """Of a process that runs one role."""

    cpu_seconds: float
    memory_bytes: int

    @classmethod
    def now(cls) -> Self:
        return cls(cpu_seconds=time.process_time(), memory_bytes=machine.resident_bytes())


class Heartbeat(Record, Generic[ReportT]):
    beat: int
    waiting_on: str | None
    seconds: dict[str, float]
    """Time since the role started, by `working` or whom it waited for."""
    report: ReportT
    closing: bool = False
    """It has ended, and is closing its environments."""
    usage: ResourceUsage | None = None
    log_messages: tuple[tuple[int, str], ...] = ()
    """The level and text of the first few messages that the role logged in a process of its own."""
