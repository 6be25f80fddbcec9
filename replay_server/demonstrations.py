"""Demonstrations as read-only batch sources: alone, paired with the run's own steps, or mixed into them."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from volery.common.chunk import Chunk
from volery.common.replay import BatchGroup, BatchSource, ReplayBuffer, SampleRequest, ShardDirectory
from volery.common.roles import Waiting
from volery.common.spec import Array, Columns
from volery.replay_server.config import ShardLayout
from volery.replay_server.shard import ReplayShard

_CHUNK_BYTES = 32 << 20


class DemoSampler:
    """Samples demonstrations from a shard of their own, so they get the same stacks, n-step sums and sequences."""

    def __init__(self, layout: ShardLayout, rows: Columns, batch_size: int, rng: np.random.Generator) -> None:
        """`rows` are one stream, as `volery.common.chunk` describes it, with the observation, action and flags."""
        self.starved, self.steps = False, layout.capacity
        self._shard, self._batch_size = ReplayShard(layout, rng), batch_size
        count = len(rows["first"])
        rows = rows | {"version": np.zeros(count, np.int64), "env": np.zeros(count, np.uint16)}
        rows |= {"index": np.arange(count), "counted": ~rows["first"]}
        for sequence, start in enumerate(range(0, count, size := max(1, _CHUNK_BYTES // layout.row_bytes))):
            chunk = Chunk(0, 0, sequence, {name: column[start : start + size] for name, column in rows.items()})
            refusal = self._shard.insert(chunk.encode())
            assert refusal is None, refusal
        self._shard.retire(0, 0)

    def draw(self, *shape: int) -> Columns:
        columns = self._shard.sample(SampleRequest(int(np.prod(shape)), 0.0)).columns
        return {name: column.reshape(*shape, *column.shape[1:]) for name, column in columns.items() if name != "key"}

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup:
        return BatchGroup(self.draw(batches, self._batch_size))


@dataclass
class PairedSampler:
    """Adds to each batch an equal number of demonstrated steps, in the columns `demo_*`."""

    source: BatchSource
    demonstrations: DemoSampler
    starved: bool = False

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        group, self.starved = self.source.poll(batches, shards), self.source.starved
        if isinstance(group, BatchGroup) and group.columns:
            drawn = self.demonstrations.draw(*group.columns["reward"].shape)
            group.columns.update({f"demo_{name}": column for name, column in drawn.items()})
        return group


@dataclass
class MixedSampler:
    """Replaces some steps of each batch with demonstrated ones, which get an importance weight of 1.

    Without a fixed `share`, they are drawn as often as if replay had been filled with them first and never evicted
    them.
    """

    source: ReplayBuffer
    demonstrations: DemoSampler
    share: float | None
    rng: np.random.Generator
    starved: bool = False

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        group, self.starved = self.source.poll(batches, shards), self.source.starved
        if isinstance(group, Waiting):
            return group
        priority, steps = group.columns["priority"], self.demonstrations.steps
        if self.share is None:
            replaced = self.rng.random(priority.shape) < steps / (steps + self.source.held)
        else:
            size = priority.shape[1]
            replaced = np.broadcast_to(np.arange(size) < max(1, round(self.share * size)), priority.shape)
        if count := int(np.count_nonzero(replaced)):
            lowest = np.broadcast_to(priority.min(axis=1, keepdims=True), priority.shape)[replaced]
            for name, column in (self.demonstrations.draw(count) | {"priority": lowest}).items():
                target = group.columns[name]
                target[replaced] = column if isinstance(target, np.ndarray) else target.new_tensor(column)
        return BatchGroup(group.columns, partial(_update_replay_priorities, group, replaced))


def _update_replay_priorities(group: BatchGroup, replaced: Array, errors: Array) -> None:
    group.update_priorities(np.where(replaced, np.nan, errors))  # a shard ignores errors that are not finite
