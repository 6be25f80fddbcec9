"""The batch sources that read from the shards: samples as from one buffer, or whole on-policy rollouts."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from volery.common.chunk import concatenate
from volery.common.replay import (
    POSITION,
    STREAM,
    BatchGroup,
    ConnectToShard,
    SampleReply,
    SampleRequest,
    Shard,
    ShardDirectory,
)
from volery.common.roles import Waiting
from volery.common.spec import Array, Columns


@dataclass(frozen=True)
class _Part:
    """One shard's share of a block."""

    shard: Shard
    reply: Future[SampleReply]
    places: Array
    """Where its samples go in the flattened block."""


class ReplaySampler:
    """A `BatchSource` that draws each sample's shard in proportion to the priority mass that it last reported."""

    def __init__(self, connect: ConnectToShard, shard_count: int, batch_size: int, rng: np.random.Generator) -> None:
        self.starved = False
        self.held = 0
        self._connect = connect
        self._batch_size = batch_size
        self._rng = rng
        self._total_priorities = np.zeros(shard_count)
        self._max_priority = 0.0
        self._directory: ShardDirectory = ()
        self._parts: list[_Part] = []

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        if shards != self._directory:  # a successor's mass is unknown, and its predecessor may never answer
            self._directory, self._parts = shards, []
            self._total_priorities[:] = 0
        if not self._parts:
            incarnations = [incarnation for incarnation in shards if incarnation is not None]
            if len(incarnations) < len(shards):
                return Waiting("replay")
            self._ask(batches * self._batch_size, incarnations)
        for part in self._parts:
            if not part.reply.done():
                return Waiting("replay", part.reply)
        parts, self._parts = self._parts, []
        if any(part.reply.exception() for part in parts):
            return Waiting("replay")

        replies = [part.reply.result() for part in parts]
        self._total_priorities[:] = [reply.stats.total_priority for reply in replies]
        self._max_priority = max(reply.stats.max_priority for reply in replies)
        self.held = sum(reply.stats.held for reply in replies)
        self.starved = not self._total_priorities.any()
        if self.starved:
            return Waiting("actors")
        asked = [part for part in parts if len(part.places)]
        if asked and all(part.reply.result().columns for part in asked):
            return self._assemble(asked, batches)
        return self.poll(batches, shards)  # that round only told the masses

    def _ask(self, count: int, incarnations: list[int]) -> None:
        """Every shard is asked, even for nothing, so that every mass stays current."""
        total = self._total_priorities.sum()
        counts = (
            self._rng.multinomial(count, self._total_priorities / total) if total else np.zeros(len(incarnations), int)
        )
        shuffled = np.split(self._rng.permutation(counts.sum()), np.cumsum(counts)[:-1])
        for index, (incarnation, places) in enumerate(zip(incarnations, shuffled, strict=True)):
            shard = self._connect(index, incarnation)
            self._parts.append(_Part(shard, shard.sample(SampleRequest(len(places), self._max_priority)), places))

    def _assemble(self, parts: list[_Part], most_batches: int) -> BatchGroup:
        count = sum(len(part.places) for part in parts)
        columns: Columns = {}
        for name, first in parts[0].reply.result().columns.items():
            column = np.empty((count, *first.shape[1:]), first.dtype)
            for part in parts:
                column[part.places] = part.reply.result().columns[name]
            columns[name] = column.reshape(-1, self._batch_size, *first.shape[1:])[:most_batches]
        keys = columns.pop("key").ravel()
        owners = [(part.shard, part.places[part.places < len(keys)]) for part in parts]
        return BatchGroup(columns, partial(_update_priorities, owners, keys))


def _update_priorities(owners: list[tuple[Shard, Array]], keys: Array, errors: Array) -> None:
    """Keys go back to the very incarnation that issued them, so a successor never sees them."""
    for shard, places in owners:
        shard.update_priorities(keys[places], errors.ravel()[places])


logger = logging.getLogger(__name__)


class RolloutSampler:
    """A `BatchSource` whose batch n is the steps of the weights with n updates.

    Rounds stay in replay until they are evicted, so a restarted learner does those since its checkpoint again.
    """

    def __init__(self, connect: ConnectToShard, steps: int, first: int) -> None:
        self.starved = False
        self._connect, self._steps, self._round = connect, steps, first
        self._directory: ShardDirectory = ()
        self._replies: list[Future[SampleReply]] = []

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        """Steps come stream by stream. The column `continues` says where the next is the same episode's next step."""
        if shards != self._directory:
            self._directory, self._replies = shards, []
        if not self._replies:
            if None in shards:
                return Waiting("replay")
            handles = (self._connect(index, serving) for index, serving in enumerate(shards) if serving is not None)
            self._replies = [shard.sample(SampleRequest(0, 0.0, self._round)) for shard in handles]
        for reply in self._replies:
            if not reply.done():
                return Waiting("replay", reply)
        replies, self._replies = self._replies, []
        if any(reply.exception() for reply in replies):
            return Waiting("replay")

        self._round += 1
        parts = [reply.result().columns for reply in replies if reply.result().columns]
        if (found := sum(len(part["key"]) for part in parts)) != self._steps:
            logger.warning("round %d is passed over: replay holds %d of its %d steps", self._round, found, self._steps)
            return BatchGroup({})
        columns = concatenate(parts)
        order = np.lexsort((columns[POSITION], columns[STREAM]))
        columns = {name: column[order] for name, column in columns.items() if name != "key"}
        # The row of a reset takes a position, so an episode's end is a gap too.
        follows = (np.diff(columns.pop(STREAM)) == 0) & (np.diff(columns.pop(POSITION)) == 1)
        columns["continues"] = np.append(follows, False)
        return BatchGroup({name: column[None] for name, column in columns.items()})
