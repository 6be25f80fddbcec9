"""Sampling over all shards as if they were one buffer."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from volery.common.replay import Block, Connect, Directory, Request, Samples, Shard
from volery.common.roles import Waiting
from volery.common.spec import Array, Columns


@dataclass(frozen=True)
class _Part:
    """One shard's share of a block."""

    shard: Shard
    reply: Future[Samples]
    places: Array
    """Where its samples go in the flattened block."""


class ReplayClient:
    """A `BatchSource` that draws each sample's shard in proportion to the priority mass that it last reported."""

    def __init__(self, connect: Connect, shard_count: int, batch_size: int, rng: np.random.Generator) -> None:
        self.starved = False
        self.held = 0
        self._connect = connect
        self._batch_size = batch_size
        self._rng = rng
        self._masses = np.zeros(shard_count)
        self._max_priority = 0.0
        self._directory: Directory = ()
        self._parts: list[_Part] = []

    def poll(self, batches: int, shards: Directory) -> Block | Waiting:
        if shards != self._directory:  # a successor's mass is unknown, and its predecessor may never answer
            self._directory, self._parts = shards, []
            self._masses[:] = 0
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
        self._masses[:] = [reply.stats.mass for reply in replies]
        self._max_priority = max(reply.stats.max_priority for reply in replies)
        self.held = sum(reply.stats.held for reply in replies)
        self.starved = not self._masses.any()
        if self.starved:
            return Waiting("actors")
        asked = [part for part in parts if len(part.places)]
        if asked and all(part.reply.result().columns for part in asked):
            return self._assemble(asked, batches)
        return self.poll(batches, shards)  # that round only told the masses

    def _ask(self, count: int, incarnations: list[int]) -> None:
        """Every shard is asked, even for nothing, so that every mass stays current."""
        total = self._masses.sum()
        counts = self._rng.multinomial(count, self._masses / total) if total else np.zeros(len(incarnations), int)
        shuffled = np.split(self._rng.permutation(counts.sum()), np.cumsum(counts)[:-1])
        for index, (incarnation, places) in enumerate(zip(incarnations, shuffled, strict=True)):
            shard = self._connect(index, incarnation)
            self._parts.append(_Part(shard, shard.sample(Request(len(places), self._max_priority)), places))

    def _assemble(self, parts: list[_Part], most_batches: int) -> Block:
        count = sum(len(part.places) for part in parts)
        columns: Columns = {}
        for name, first in parts[0].reply.result().columns.items():
            column = np.empty((count, *first.shape[1:]), first.dtype)
            for part in parts:
                column[part.places] = part.reply.result().columns[name]
            columns[name] = column.reshape(-1, self._batch_size, *first.shape[1:])[:most_batches]
        keys = columns.pop("key").ravel()
        owners = [(part.shard, part.places[part.places < len(keys)]) for part in parts]
        return Block(columns, partial(_reprioritize, owners, keys))


def _reprioritize(owners: list[tuple[Shard, Array]], keys: Array, errors: Array) -> None:
    """Keys go back to the very incarnation that issued them, so a successor never sees them."""
    for shard, places in owners:
        shard.reprioritize(keys[places], errors.ravel()[places])
