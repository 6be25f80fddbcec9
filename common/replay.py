"""The protocols and messages through which the other roles talk to replay."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from volery.common.messages import Heartbeat, RoleReport
from volery.common.roles import Waiting
from volery.common.spec import Array, ArraySpec, Columns
from volery.common.storage import Storage

INFO_PREFIX = "info/"
"""An extra column named `info/KEY` holds that key of each step's info, or zero where it is missing."""
STREAM, POSITION = "stream", "position"
"""The extra columns that put a rollout's steps in order: the environment, and the row's index in its stream."""
STEP_NUMBER = "step_number"
"""The extra column that names a step for good, together with its stream: how many its actor had sent before it."""
INTERVENED = "intervened"
"""The extra column that is true where somebody other than the policy chose the action."""
ACHIEVED_GOAL, DESIRED_GOAL = "obs/achieved_goal", "obs/desired_goal"
ORIGINAL_GOAL, RELABELLED = "original_goal", "relabelled"
"""The columns that hindsight adds to a sample: the goal that its reward was given for, and whether it has a new one."""
GoalStrategy = Literal["future", "final", "episode"]
TOO_EARLY = "it has overtaken the chunk before it"


@dataclass(frozen=True)
class Hindsight:
    """How sampled steps get new goals (Andrychowicz et al., 2017)."""

    strategy: GoalStrategy = "future"
    share: float = 0.8


@dataclass(frozen=True)
class SampleWindow:
    """What is gathered around a sampled step. Every part of it stops at the ends of the step's episode."""

    n_step: int = 1
    discount: float = 0.99
    stack: int = 1
    """The frame stack of `obs` and `next_obs`, oldest first and zero-padded. Above 1, they gain an axis."""
    sequence: int = 0
    """How many steps, from the sampled one on, are also returned one by one in the `sequence_*` columns."""
    clip_rewards: bool = False
    """Whether sampled rewards are clipped to ±1. The stored ones stay as they are."""
    reward: float | None = None
    """A constant that replaces every sampled reward, if it is set."""
    extras: Mapping[str, ArraySpec] = field(default_factory=dict)
    """Further columns of each step. Shards store and gather them without knowing their meaning."""
    hindsight: Hindsight | None = None
    """If set, samples get new goals, and keep their old rewards until `HindsightRewards` has computed the new ones."""

    @property
    def horizon(self) -> int:
        """How many steps, from the sampled one on, must be stored before it can be sampled."""
        return max(self.n_step, self.sequence)


@dataclass(frozen=True)
class ShardStats:
    """A shard's step counts, priorities and memory use."""

    inserted: int
    """Steps ever acknowledged, evicted ones included."""
    held: int
    served: int
    """Steps that this incarnation has stored or returned as samples."""
    total_priority: float
    """The summed priorities of the steps that can be sampled."""
    max_priority: float
    bytes: int
    damaged: bool
    """True if steps in the middle of the shard's log could not be read. They still count as inserted."""
    from_clients: int = 0
    """How many of the inserted steps outside clients took."""
    backlog_bytes: int = 0
    """The records that wait to become durable, before compression."""


@dataclass(frozen=True)
class SampleRequest:
    """A request to one shard for `count` sampled steps."""

    count: int
    max_priority: float
    """The highest priority over all shards, so that new steps get the same priority on every shard."""
    version: int | None = None
    """If set, the shard does not sample, but returns every step taken by the weights with this many updates."""
    only_interventions: bool = False
    """Whether to sample uniformly among the interventions. The reply's `total_priority` is then their number."""
    keys: Array | None = None
    """If set, the shard does not sample, but returns those of these steps that it still holds."""


@dataclass(frozen=True)
class SampleReply:
    """A shard's answer to a `SampleRequest`."""

    columns: Columns
    """Empty if nothing was asked for, or nothing could be sampled."""
    stats: ShardStats


@dataclass(frozen=True)
class RowsRequest:
    """A request for a shard's rows, from the serial `start` on."""

    start: int
    max_rows: int
    pending: Array
    """The serials of earlier steps whose windows were not complete yet."""


@dataclass(frozen=True)
class RowsReply:
    """A shard's answer to a `RowsRequest`."""

    start: int
    """The serial of the first row. It is higher than was asked for if rows have been evicted since."""
    oldest: int
    end: int
    """The shard holds the serials from `oldest` up to this one."""
    columns: Columns
    previous: Array
    state: Array
    priority: Array
    """These three are each row's link to the one before it, its state and its priority."""
    pending_state: Array
    max_priority: float


class Shard(Protocol):
    """A handle on one incarnation of a shard. When that is gone, the futures fail."""

    def insert(self, chunk: bytes, after: int | None = None) -> Future[str | None]:
        """The result is None once the chunk is durable, now or by an earlier attempt, or else why it was refused.

        That is TOO_EARLY if the shard does not yet have the same actor's chunk with the sequence number `after`.
        """

    def read_rows(self, request: RowsRequest) -> Future[RowsReply]: ...

    def sample(self, request: SampleRequest) -> Future[SampleReply]: ...

    def list_steps(self, first_key: int) -> Future[Columns]:
        """The key, version, stream and number of each durable step from that key on, in the order of their keys."""

    def update_priorities(self, keys: Array, errors: Array) -> None: ...

    def retire(self, slot: int, incarnation: int) -> Future[int]:
        """Refuses this actor from now on, and truncates its open episodes. Returns how many steps it stored here."""

    def save(self, file: Storage | None) -> Future[None]:
        """Answers once the log is durable, and the priorities are in `file`."""

    def health(self) -> Future[tuple[ShardStats, Heartbeat[RoleReport]]]: ...


ConnectToShard = Callable[[int, int], Shard]
"""Returns the handle for a shard's index and incarnation."""

ShardDirectory = Sequence[int | None]
"""The serving incarnation of each shard, or None while it has none."""


@dataclass(frozen=True)
class BatchGroup:
    """Many batches, fetched at once."""

    columns: dict[str, Any]
    """Arrays or tensors, [batches, batch size, ...]. Empty if the batch was lost, and its update is then skipped."""
    update_priorities: Callable[[Array], None] = lambda _: None
    """Takes the error of every sample, [batches, batch size]."""
    cursor: Array | None = None
    """From a source that hands out each step once, in groups of one batch: the steps so far. Checkpoints keep it."""
    metrics: Mapping[str, float] = field(default_factory=dict)


class Column(Protocol):
    """The part of an array's interface that a ring buffer needs of a column."""

    def __setitem__(self, rows: slice | Array, values: Any) -> None: ...

    def take(self, rows: Array, axis: int = 0) -> Any: ...


class DeviceMemory(Protocol):
    """The memory of the learner's device, in which a mirror of replay keeps its large columns."""

    def column(self, field: ArraySpec, count: int) -> Column:
        """Its last row is zero. Taking from it gives tensors."""

    def merge(self, parts: Sequence[Any], order: Array) -> Any:
        """Concatenates arrays or tensors, and puts the rows in this order."""


class BatchSource(Protocol):
    """Where the learner gets its batches: replay, rollouts or demonstrations."""

    starved: bool
    """True if the last attempt found nothing that can be sampled."""

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        """Asks for up to `batches` batches, or returns those that an earlier call asked for. It never blocks."""


class ReplayBuffer(BatchSource, Protocol):
    """A batch source that samples the run's stored steps."""

    @property
    def held(self) -> int:
        """The steps that it samples from."""
