"""Demonstrations as read-only batch sources: alone, before the run's own steps, or paired or mixed with them."""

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
class PretrainingSampler:
    """Gives `batches` batches of demonstrations, and from then on those of `source`."""

    demonstrations: DemoSampler
    batches: int
    source: BatchSource
    starved: bool = False

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        if (count := min(batches, self.batches)) > 0:
            self.batches -= count
            return self.demonstrations.poll(count, shards)
        group, self.starved = self.source.poll(batches, shards), self.source.starved
        return group


@dataclass
class MixedSampler:
    """Replaces some steps of each batch with demonstrations and interventions, which get an importance weight of 1.

    The two are sampled as one set of steps. Without a fixed `share`, they are drawn as often as if replay had been
    filled with them first and never evicted them.
    """

    source: ReplayBuffer
    demonstrations: DemoSampler | None
    share: float | None
    rng: np.random.Generator
    interventions: ReplayBuffer | None = None
    """Its batches must be large enough to fill all the places that are replaced."""
    starved: bool = False
    _own_steps: BatchGroup | None = None

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        if (group := self._own_steps) is None:
            polled, self.starved = self.source.poll(batches, shards), self.source.starved
            if isinstance(polled, Waiting):
                return polled
            group = self._own_steps = polled
        intervened, intervened_steps = None, 0
        if self.interventions:
            intervened = self.interventions.poll(len(group.columns["priority"]), shards)
            if isinstance(intervened, Waiting) and intervened.on == "replay":
                return intervened
            intervened_steps = self.interventions.held if isinstance(intervened, BatchGroup) else 0
        self._own_steps = None

        steps = intervened_steps + (self.demonstrations.steps if self.demonstrations else 0)
        from_demos = replaced = self._places(group.columns["priority"].shape, steps)
        if isinstance(intervened, BatchGroup):
            from_demos = replaced & (self.rng.random(replaced.shape) >= intervened_steps / steps)
            count = np.count_nonzero(places := replaced & ~from_demos)
            _replace(
                group, places, {name: x.reshape(-1, *x.shape[2:])[:count] for name, x in intervened.columns.items()}
            )
        if self.demonstrations and (count := np.count_nonzero(from_demos)):
            _replace(group, from_demos, self.demonstrations.draw(int(count)))
        return BatchGroup(group.columns, partial(_update_replay_priorities, group, replaced))

    def _places(self, shape: tuple[int, int], steps: int) -> Array:
        if self.share is None:
            return self.rng.random(shape) < steps / (steps + self.source.held)
        places = max(1, round(self.share * shape[1]))
        if not self.demonstrations:  # or the first intervention alone would fill half of every batch
            places = min(places, steps)
        return np.broadcast_to(np.arange(shape[1]) < places, shape)


def _replace(group: BatchGroup, places: Array, samples: Columns) -> None:
    priority = group.columns["priority"]
    lowest = np.broadcast_to(priority.min(axis=1, keepdims=True), priority.shape)[places]
    for name, column in (samples | {"priority": lowest}).items():
        target = group.columns[name]
        target[places] = column if isinstance(target, np.ndarray) else target.new_tensor(column)


def _update_replay_priorities(group: BatchGroup, replaced: Array, errors: Array) -> None:
    group.update_priorities(np.where(replaced, np.nan, errors))  # a shard ignores errors that are not finite
