"""What the supervisor and the roles tell one another through the store.

Every key that a role writes holds its incarnation, so nobody reads what a replaced role goes on writing.
"""

import time
from typing import Generic, Self, TypeVar

from pydantic import JsonValue

from volery.common import machine
from volery.common.metrics import EpisodeStats
from volery.common.settings import JsonModel

Version = tuple[int, int]
"""A learner's incarnation and its updates. A restarted learner's weights are newer, though it has fewer updates."""

CONTROL_KEY = "control"


def quota_key(incarnation: int) -> str:
    return f"quota/{incarnation}"


def heartbeat_key(incarnation: int) -> str:
    return f"heartbeat/{incarnation}"


def weights_key(incarnation: int) -> str:
    return f"weights/{incarnation}"


class EvaluationRequest(JsonModel):
    """The supervisor's request for an evaluation. The `final` one follows the last update."""

    env_steps: int
    final: bool = False

    @property
    def is_first(self) -> bool:
        """Whether it is for the policy that the run started with."""
        return not (self.env_steps or self.final)


class EnvChange(JsonModel):
    """The values of all the attributes that have been set in the training envs. Each change has a higher number."""

    number: int = 0
    values: dict[str, JsonValue] = {}  # noqa: RUF012 (pydantic copies it)


class EnvChangeResult(JsonModel):
    """The latest change that an actor has tried, and why it failed, if it did."""

    number: int = 0
    error: str | None = None


class VersionRange(JsonModel):
    """The weights with which actors may take steps."""

    oldest: Version | None = None
    """The oldest version that may act. None if none may, as while there is no learner."""
    min_updates: int = 0
    """A step that was already taken by weights with fewer updates is not counted. It never falls."""
    max_updates: int | None = None

    def __contains__(self, version: Version) -> bool:
        is_too_new = self.max_updates is not None and version[1] > self.max_updates
        return self.oldest is not None and version >= self.oldest and version[1] >= self.min_updates and not is_too_new


class ControlState(JsonModel):
    """The state of the run, which the supervisor publishes for every role."""

    shards: tuple[int | None, ...]
    """The serving incarnation of each shard, or None while it has none."""
    env_steps: int = 0
    warmup_steps: int = 0
    """The setting, plus the steps that went into refilling lost replay."""
    chunk_steps: int = 1
    """An actor sends its steps once it has collected this many."""
    learner: int = 0
    weights: Version | None = None
    """The latest version that the learner has published."""
    required_weights: VersionRange = VersionRange()
    halted: bool = False
    """True when the learner must stop updating."""
    has_ended: bool = False
    """True once the run wants no more steps. One that has failed or got SIGTERM does, when it is resumed."""
    checkpoint: str | None = None
    evaluation: EvaluationRequest | None = None
    env_change: EnvChange = EnvChange()


class StepQuota(JsonModel):
    """How many steps an actor may take, counted from its start. The evaluator's quota only tells it to stop."""

    steps: int = 0
    random_steps: int = 0
    """The actor takes random actions until it has taken this many steps."""
    first_step: int | None = None
    """For a colocated actor, which paces itself: the run's steps before its own, once they have been counted."""
    stop_requested: bool = False
    stop_now: bool = False
    """The actor must close its environments now, even if it has steps that are not delivered."""


class RoleReport(JsonModel):
    """What a role tells the supervisor in each heartbeat."""

    progress: int
    """Rises whenever the role gets work done. A crash counts as a repeat if this has not risen."""


class ActorReport(RoleReport):
    """An actor's steps and episodes so far."""

    acknowledged: int
    """The steps that replay has stored."""
    acting_updates: int | None
    """The update count of the weights that took its latest step. None while it acts at random."""
    min_updates: int = 0
    """No step that it has yet to deliver, now or later, is of weights with fewer updates."""
    steps: int = 0
    interventions: int = 0
    """The steps that it has taken, and how many of them were interventions."""
    episodes: int
    recent_episodes: tuple[EpisodeStats, ...]
    bad_steps: int
    last_bad_step: str | None
    info_keys: tuple[str, ...] = ()
    """The info keys that are read and have held a number so far."""
    env_change: EnvChangeResult = EnvChangeResult()


class ClientStatus(JsonModel):
    """An outside client that is connected."""

    id: int
    address: str
    steps: int
    """Its steps that have been acknowledged since it last connected."""


class GatewayReport(ActorReport):
    """The steps and episodes of all outside clients, and those clients that are connected now."""

    clients: tuple[ClientStatus, ...]
    refusals: int
    last_refusal: str | None


class EvaluationResult(JsonModel):
    """The episodes of one finished evaluation."""

    request: EvaluationRequest
    env_steps: int
    """The run's env steps when the evaluation began."""
    updates: int
    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    success_rate: float | None = None
    faults: int = 0
    """The number of episodes that an invalid step cut short."""
    cut_off: int = 0
    """The number of episodes that were cut off at the default step limit."""

    @property
    def mean_return(self) -> float | None:
        """None if there were faults, as the mean of the complete episodes would count only those that went well."""
        return None if self.faults else sum(self.returns) / len(self.returns)


class EvaluatorReport(RoleReport):
    """The evaluator's latest result."""

    latest: EvaluationResult | None


class LearnerReport(RoleReport):
    """The learner's updates, latest checkpoint and training metrics."""

    updates: int
    prepared: int = 0
    """The updates of the algorithm's preparation, which come before the others."""
    has_updated: bool = False
    """Whether it has done an update since it started. The first is slow, as it compiles."""
    published: int
    starved_at: int | None
    """The run's env steps at a moment when updates were due but nothing could be sampled."""
    checkpoint: tuple[str, int] | None
    """The name and the update count of the last checkpoint written."""
    metrics: dict[str, float]
    actor: ActorReport | None = None
    evaluator: EvaluatorReport | None = None
    """The reports of the roles that are colocated with it."""


ReportT = TypeVar("ReportT", bound=RoleReport, covariant=True)


class ResourceUsage(JsonModel):
    """The CPU time and memory of a process that runs one role."""

    cpu_seconds: float
    memory_bytes: int

    @classmethod
    def now(cls) -> Self:
        return cls(cpu_seconds=time.process_time(), memory_bytes=machine.resident_bytes())


class Heartbeat(JsonModel, Generic[ReportT]):
    """The message by which a role shows the supervisor that it is alive, and what it is doing."""

    beat: int
    waiting_on: str | None
    seconds: dict[str, float]
    """The time since the role started, split into `working` and each role that it waited for."""
    report: ReportT
    closing: bool = False
    """True once the role has ended and is closing its environments."""
    usage: ResourceUsage | None = None
    log_messages: tuple[tuple[int, str], ...] = ()
    """The level and text of the first few messages that the role logged in a process of its own."""
