"""Replay's settings, and the sizes that follow from them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from volery.common.chunk import Schema, stored_schema
from volery.common.cluster import ResourceConfig
from volery.common.replay import SampleWindow
from volery.common.settings import Names, PositiveCount
from volery.common.spec import ArraySpec, Spec

_INDEX_BYTES_PER_ROW = 28  # two links, a state, and a leaf of the sum tree with its share of the nodes above
_STEPS_PER_SPARE_ROW = 16
_ASSUMED_COMPRESSION = 3
_POINTER_BYTES = 8
_DEFAULT_BYTES = 8 * 10**9
GROWTH_FACTOR = 1.25
"""The factor by which a ring buffer grows when it runs out of rows."""


class ReplayConfig(ResourceConfig):
    """The `replay.*` settings."""

    shards: Annotated[PositiveCount, Field(le=1024)] = 1
    """Number of processes (shards) that hold the replay buffer; together they sample like one buffer. Raise it if
    replay is the bottleneck, or does not fit on one node."""
    capacity: PositiveCount = 1_000_000
    """Replay buffer size, in steps, split evenly over the shards. By default a million, but no more than fit in 8 GB,
    and at most 64 rollouts for on-policy algorithms. Lower it to save memory."""
    log: bool = True
    """Write every step to a durable log before acknowledging it (a write-ahead log). Without it, a shard that dies
    restarts empty."""
    compress: bool = False
    """Compress images in replay memory, losslessly. It saves much for drawn scenes such as Atari's, and little for
    noisy ones."""
    deduplicate: Names = ()
    """Keys of the observation that seldom change, such as a goal image, separated by commas. Each distinct value is
    then stored once, in memory and in the log."""
    mirror: bool | None = None
    """Keep a copy of replay on the learner's device and sample there, so that each step is sent to the learner once. By
    default it does if replay takes at most half of the GPU's free memory, or on a CPU at most 0.5 GB."""


def row_bytes(spec: Spec, extras: Iterable[ArraySpec] = ()) -> int:
    return sum(field.nbytes for field in (*stored_schema(spec).values(), *extras)) + _INDEX_BYTES_PER_ROW


def default_capacity(spec: Spec) -> int:
    """The steps that fit in the default memory, at most a million, rounded down to two significant digits."""
    steps = min(1_000_000, _DEFAULT_BYTES * _STEPS_PER_SPARE_ROW // (_STEPS_PER_SPARE_ROW + 1) // row_bytes(spec))
    return max(1, steps - steps % 10 ** max(0, len(str(steps)) - 2))


def even_shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


@dataclass(frozen=True)
class ShardLayout:
    """What one shard stores, and how much memory that takes."""

    spec: Spec
    window: SampleWindow
    capacity: int
    priority_exponent: float = 0.0
    new_priority: float | None = None
    """The priority of a step that has not been sampled yet. By default the highest so far."""
    compress: bool = False
    expected_steps: int | None = None
    """The shard's share of the whole run's steps, if that is known. No memory is allocated for more."""
    episode_steps: float | None = None
    """The mean length of an episode, if that is known. It changes only the projected size."""
    deduplicated: tuple[str, ...] = ()
    """The columns in which equal values are stored once. The projected size assumes one value for each episode."""

    @property
    def schema(self) -> Schema:
        return stored_schema(self.spec) | dict(self.window.extras)

    @property
    def rows(self) -> int:
        """The rows to allocate, with a margin for resets and context. The ring grows if episodes are too short for
        it."""
        return self._steps + self._steps // _STEPS_PER_SPARE_ROW + 64

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.spec, self.window.extras.values())

    @property
    def compressed_columns(self) -> Schema:
        """The columns that are kept compressed."""
        return self.spec.without(self.deduplicated).images if self.compress else {}

    @property
    def packed_columns(self) -> Schema:
        """The columns that are compressed or deduplicated, so that their size depends on their contents."""
        return self.compressed_columns | {name: self.spec.observation[name] for name in self.deduplicated}

    @property
    def unpacked_row_bytes(self) -> int:
        return self.row_bytes - sum(field.nbytes - _POINTER_BYTES for field in self.packed_columns.values())

    @property
    def bytes(self) -> int:
        """The memory of the full shard. With compression it is an estimate."""
        rows = self.rows if self._filled_rows <= self.rows else math.ceil(GROWTH_FACTOR * self._filled_rows)
        return rows * self._stored_row_bytes

    @property
    def peak_bytes(self) -> int:
        """The most memory that the shard ever takes: while a ring buffer grows, it holds its rows twice."""
        copied, size = 0, self.rows
        while size < self._filled_rows:
            copied, size = size, math.ceil(GROWTH_FACTOR * size)
        return max(size, 2 * copied) * self._stored_row_bytes

    @property
    def _steps(self) -> int:
        return min(self.capacity, self.expected_steps or self.capacity)

    @property
    def _filled_rows(self) -> int:
        """The rows of the full shard: one for each step, and one for each episode's reset."""
        return self._steps + math.ceil(self._steps / (self.episode_steps or math.inf))

    @property
    def _stored_row_bytes(self) -> int:
        compressed = sum(field.nbytes for field in self.compressed_columns.values())
        deduplicated = sum(self.spec.observation[name].nbytes for name in self.deduplicated)
        rows_per_value = 1 + round(self.episode_steps or _STEPS_PER_SPARE_ROW)
        return self.unpacked_row_bytes + compressed // _ASSUMED_COMPRESSION + deduplicated // rows_per_value
