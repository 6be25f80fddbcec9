"""Replay's settings, and the sizes that follow from them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from volery.common.chunk import Schema, stored_schema
from volery.common.cluster import ResourceConfig
from volery.common.replay import SampleWindow
from volery.common.settings import PositiveCount
from volery.common.spec import ArraySpec, Spec

_INDEX_BYTES_PER_ROW = 28  # two links, a state, and a leaf of the sum tree with its share of the nodes above
_STEPS_PER_SPARE_ROW = 16
_ASSUMED_COMPRESSION = 3
_POINTER_BYTES = 8
_DEFAULT_BYTES = 8 * 10**9
GROWTH = 1.25
"""Of a ring that has run out of rows."""


class ReplayConfig(ResourceConfig):
    shards: Annotated[PositiveCount, Field(le=1024)] = 1
    """Processes that hold replay. They sample like one buffer."""
    capacity: PositiveCount = 1_000_000
    """Steps kept, split evenly over the shards. By default fewer if a million would take over 8 GB; and no more
    than 64 rounds, if the run goes in those."""
    log: bool = True
    """Write steps to disk before acknowledging them. Without it, a shard that dies comes back empty."""
    compress: bool = False
    """Keep images compressed in memory, without loss. It pays for drawn scenes such as Atari's, not for noisy ones."""


def row_bytes(spec: Spec, extras: Iterable[ArraySpec] = ()) -> int:
    return sum(field.nbytes for field in (*stored_schema(spec).values(), *extras)) + _INDEX_BYTES_PER_ROW


def default_capacity(spec: Spec) -> int:
    """A round number of steps, at most a million."""
    steps = min(1_000_000, _DEFAULT_BYTES * _STEPS_PER_SPARE_ROW // (_STEPS_PER_SPARE_ROW + 1) // row_bytes(spec))
    return max(1, steps - steps % 10 ** max(0, len(str(steps)) - 2))


def even_shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


@dataclass(frozen=True)
class ShardLayout:
    """What one shard holds."""

    spec: Spec
    window: SampleWindow
    capacity: int
    priority_exponent: float = 0.0
    new_priority: float | None = None
    """Of a step that has not been sampled. By default the highest so far."""
    compress: bool = False
    expected_steps: int | None = None
    """Its share of the whole run, if that is known. No memory is set aside for more."""
    episode_steps: float | None = None
    """The mean length of an episode, if that is known. It changes only the projected size."""

    @property
    def schema(self) -> Schema:
        return stored_schema(self.spec) | dict(self.window.extras)

    @property
    def rows(self) -> int:
        """Resets and context take rows too. A ring grows if episodes are too short for this margin."""
        return self._steps + self._steps // _STEPS_PER_SPARE_ROW + 64

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.spec, self.window.extras.values())

    @property
    def packed(self) -> Schema:
        """The columns that are kept compressed."""
        return self.spec.images if self.compress else {}

    @property
    def unpacked_row_bytes(self) -> int:
        return self.row_bytes - sum(field.nbytes - _POINTER_BYTES for field in self.packed.values())

    @property
    def bytes(self) -> int:
        """When it is full. With compression, an estimate."""
        rows = self.rows if self._filled_rows <= self.rows else math.ceil(GROWTH * self._filled_rows)
        return rows * self._kept_row_bytes

    @property
    def peak_bytes(self) -> int:
        """While a ring grows, it holds its rows twice."""
        copied, size = 0, self.rows
        while size < self._filled_rows:
            copied, size = size, math.ceil(GROWTH * size)
        return max(size, 2 * copied) * self._kept_row_bytes

    @property
    def _steps(self) -> int:
        return min(self.capacity, self.expected_steps or self.capacity)

    @property
    def _filled_rows(self) -> int:
        """Each episode has a row for its reset."""
        return self._steps + math.ceil(self._steps / (self.episode_steps or math.inf))

    @property
    def _kept_row_bytes(self) -> int:
        return self.unpacked_row_bytes + sum(field.nbytes for field in self.packed.values()) // _ASSUMED_COMPRESSION
