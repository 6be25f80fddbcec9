"""A shard's memory: rows in preallocated columns, oldest evicted first."""

from typing import Any

import numpy as np

from volery.common.replay import INTERVENED, DeviceMemory
from volery.common.spec import Array, ArraySpec, Columns
from volery.replay_server import episode_links
from volery.replay_server.compression import CompressedFrames
from volery.replay_server.config import GROWTH_FACTOR, ShardLayout
from volery.replay_server.deduplication import DeduplicatedColumn
from volery.replay_server.sum_tree import SumTree

HOST_COLUMNS = "reward", "terminated", "truncated", "version"
_PRIORITY_EPSILON = 1e-6  # so that every step can still be sampled


class RingBuffer:
    """The rows that one shard holds, with their episode links and their priorities."""

    def __init__(self, layout: ShardLayout, first_serial: int = 0, memory: DeviceMemory | None = None) -> None:
        """With `memory`, the large columns are kept there. The links, the priorities and the rewards never are."""
        self.layout = layout
        self._memory = memory
        self._newest_version, self._newest_from = -1, first_serial  # no earlier row has that version
        self.oldest = self.end = first_serial
        self.held = 0
        self.max_priority = 1.0
        self._interventions = np.zeros(0, np.int64)  # their serials, in order
        self._unpacked_row_bytes = layout.unpacked_row_bytes
        self._allocate(layout.rows)

    @property
    def new_priority(self) -> float:
        return self.layout.new_priority or self.max_priority

    @property
    def bytes(self) -> int:
        packed_bytes = sum(self.columns[name].nbytes for name in self.layout.packed_columns)
        return min(self.size, self.end) * self._unpacked_row_bytes + packed_bytes

    @staticmethod
    def new_tails(envs: int) -> Array:
        """The `tails` of an actor that has sent nothing yet."""
        return np.full((envs, 2), episode_links.NO_ROW, np.int64)

    def append(self, rows: Columns, tails: Array) -> None:
        """Add one actor's rows. `tails` is where its streams left off; see `episode_links.append`."""
        window, count = self.layout.window, len(rows["env"])
        self.write_after_end(rows, count)
        if INTERVENED in rows and len(intervened := np.flatnonzero(rows[INTERVENED] & rows["counted"])):
            self._interventions = np.append(self._held_interventions(), self.end + intervened)
        ends = rows["terminated"] | rows["truncated"]
        positions = np.array([rows["env"], rows["index"], rows["first"], rows["counted"], ends], np.int64)
        changed = np.empty(count + len(tails) * window.horizon + window.stack, np.int64)
        added, ready = episode_links.append(
            self.links, self.oldest, self.end, window.stack, window.horizon, tails, positions, changed
        )
        self.tree.set(changed[:ready], self.new_priority)
        self.end += count
        self.held += added

        if (excess := self.held - self.layout.capacity) > 0:
            self.oldest, evicted = episode_links.evict(self.links, self.oldest, window.stack, excess, changed)
            self.tree.set(changed[:evicted], 0.0)
            self.held -= evicted

    def write_after_end(self, rows: Columns, count: int) -> None:
        """Makes room for these rows and copies their columns. The caller links them, and moves `end`."""
        if (needed := self.end - self.oldest + count) > self.size:
            self._grow(int(needed * GROWTH_FACTOR))
        start = self.end % self.size
        fitting = min(count, self.size - start)
        for name, column in self.columns.items():
            column[start : start + fitting] = rows[name][:fitting]
            if fitting < count:
                column[: count - fitting] = rows[name][fitting:]
        if count and (version := int(rows["version"].max())) > self._newest_version:
            self._newest_version, self._newest_from = version, self.end

    def truncate(self, tails: Array) -> None:
        """Ends these streams, so that their last steps can be sampled with the shorter windows that they have."""
        horizon = self.layout.window.horizon
        ready = np.empty(len(tails) * horizon, np.int64)
        found = 0
        for serial in tails[:, 0]:
            found = episode_links.release(self.links, self.oldest, serial, 0, horizon, ready, found)
        self.tree.set(ready[:found], self.new_priority)

    def prioritize(self, serials: Array, priorities: Array) -> None:
        """Ignores steps that were evicted since they were sampled, and priorities that are not finite."""
        rows, values, highest = episode_links.still_ready(self.links.state, self.oldest, self.end, serials, priorities)
        self.tree.set(rows, values)
        self.max_priority = max(self.max_priority, highest)

    def prioritize_by_errors(self, serials: Array, errors: Array) -> None:
        magnitudes = np.abs(errors, dtype=np.float64) + _PRIORITY_EPSILON
        self.prioritize(serials, magnitudes**self.layout.priority_exponent)

    def serials(self, rows: Array) -> Array:
        serials: Array = (rows - self.oldest) % self.size + self.oldest
        return serials

    def ready_serials(self) -> Array:
        """The serials of all steps that can be sampled, oldest first."""
        return np.sort(self.serials(np.flatnonzero(self.links.state == episode_links.READY)))

    def ready_rows(self, version: int) -> Array:
        """The steps that the weights with this many updates took. Only an older version needs a full scan."""
        start = max(self.oldest, self._newest_from) if version == self._newest_version else self.oldest
        rows = np.arange(start, self.end) % self.size
        is_wanted: Array = self.columns["version"].take(rows, 0) == version
        return rows.compress(is_wanted & (self.links.state[rows] == episode_links.READY))

    def ready_among(self, serials: Array) -> Array:
        """The rows of those of these serials that are steps, are still held, and can be sampled."""
        rows = serials[serials >= self.oldest] % self.size
        return rows.compress(self.links.state[rows] == episode_links.READY)

    def ready_interventions(self) -> Array:
        """The rows of the interventions that can be sampled."""
        rows = self._held_interventions() % self.size
        return rows.compress(self.links.state[rows] == episode_links.READY)

    def _held_interventions(self) -> Array:
        return self._interventions[np.searchsorted(self._interventions, self.oldest) :]

    def _allocate(self, size: int) -> None:
        self.size = size
        # The extra last row stays zero. NO_ROW indexes it, so gathers pad without a second pass.
        self.columns = {name: self._new_column(name, field, size + 1) for name, field in self.layout.schema.items()}
        self.links = episode_links.new_links(size)
        self.tree = SumTree(size)

    def _new_column(self, name: str, field: ArraySpec, count: int) -> Any:
        if name in self.layout.deduplicated:
            return DeduplicatedColumn(field, count)
        if self._memory and name not in HOST_COLUMNS:
            return self._memory.column(field, count)
        return CompressedFrames(field, count) if name in self.layout.compressed_columns else field.zeros(count)

    def _grow(self, size: int) -> None:
        serials = np.arange(self.oldest, self.end)
        sources, targets = serials % self.size, serials % size
        old_arrays, priorities = [*self.columns.values(), *self.links], self.tree.leaves[sources]
        self._allocate(size)
        for old, new in zip(old_arrays, [*self.columns.values(), *self.links], strict=True):
            for start in range(0, len(serials), 4096):  # in slices, or indexing would make a third copy
                new[targets[start : start + 4096]] = old.take(sources[start : start + 4096], 0)
        self.tree.set(targets, priorities)
