"""How the other roles talk to replay."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from volery.common.messages import Heartbeat, RoleReport
from volery.common.roles import Waiting
from volery.common.spec import Array, ArraySpec, Columns
from volery.common.storage import Storage

INFO_PREFIX = "info/"
"""An extra column whose name starts so holds that key of each step's info, or zero."""
STREAM, POSITION = "stream", "position"
"""The extra columns by which a round's steps are put in order: which environment of the run, and which of its rows."""


@dataclass(frozen=True)
class SampleWindow:
    """What is gathered around a sampled step. Every part of it stops at the ends of the step's episode."""

    n_step: int = 1
    discount: float = 0.99
    stack: int = 1
    """Observations in `obs` and `next_obs`, oldest first and zero-padded. Above 1 they gain an axis."""
    sequence: int = 0
    """Steps, from the sampled one on, that are also given one by one in the `sequence_*` columns."""
    clip_rewards: bool = False
    """Each reward is given within ±1. It is stored as it was."""
    reward: float | None = None
    """Given in place of every stored reward."""
    extras: Mapping[str, ArraySpec] = field(default_factory=dict)
    """Further columns of each step. Shards store and gather them without knowing their meaning."""

    @property
    def horizon(self) -> int:
        """Steps, from the sampled one on, that must be stored before it can be sampled."""
        return max(self.n_step, self.sequence)


@dataclass(frozen=True)
class ShardStats:
    inserted: int
    """Steps ever acknowledged, evicted ones included."""
    held: int
    served: int
    """Steps that this incarnation has stored or given out."""
    total_priority: float
    """The summed priorities of the steps that can be sampled."""
    max_priority: float
    bytes: int
    damaged: bool
    """Steps in the middle of its log could not be read. They still count as inserted."""


@dataclass(frozen=True)
class SampleRequest:
    count: int
    max_priority: float
    """The highest over all shards, so that new steps start equal wherever they land."""
    version: int | None = None
    """In place of a sample, every step that was taken by the weights with this many updates."""


@dataclass(frozen=True)
class SampleReply:
    columns: Columns
    """Empty if nothing was asked for, or nothing could be sampled."""
    stats: ShardStats


class Shard(Protocol):
    """A handle on one incarnation of a shard. When that is gone, the futures fail."""

    def insert(self, chunk: bytes) -> Future[str | None]:
        """None acknowledges that the chunk is durable, now or by an earlier attempt. A string refuses it."""

    def sample(self, request: SampleRequest) -> Future[SampleReply]: ...

    def update_priorities(self, keys: Array, errors: Array) -> None: ...

    def retire(self, slot: int, incarnation: int) -> Future[int]:
        """Refuse this actor from now on and truncate its open episodes. Gives the steps that it stored here."""

    def save(self, file: Storage | None) -> Future[None]:
        """Answers once the log is durable, and the priorities are in `file`."""

    def health(self) -> Future[tuple[ShardStats, Heartbeat[RoleReport]]]: ...


ConnectToShard = Callable[[int, int], Shard]
"""Gives the handle for a shard's index and incarnation."""

ShardDirectory = Sequence[int | None]
"""The serving incarnation of each shard, or None while it has none."""


@dataclass(frozen=True)
class BatchGroup:
    """Many batches, fetched at once."""

    columns: Columns
    """Each [batches, batch size, ...]. Empty for a batch that was lost, and whose update is passed over."""
    update_priorities: Callable[[Array], None] = lambda _: None
    """Takes the error of every sample, [batches, batch size]."""


class BatchSource(Protocol):
    starved: bool
    """The last attempt found nothing that can be sampled."""

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        """Ask for up to `batches` batches, or take those that an earlier call asked for."""
