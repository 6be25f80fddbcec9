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

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ShardRequest:
    """One shard's share of a batch group."""

    shard: Shard
    reply: Future[SampleReply]
    positions: Array
    """Where its samples go in the flattened batch group."""


class ReplaySampler:
    """A `BatchSource` that draws each sample's shard in proportion to the total priority that it last reported."""

    def __init__(
        self,
        connect: ConnectToShard,
        shard_count: int,
        batch_size: int,
        rng: np.random.Generator,
        only_interventions: bool = False,
    ) -> None:
        self._only_interventions = only_interventions
        self.starved = False
        self.held = 0
        self._connect = connect
        self._batch_size = batch_size
        self._rng = rng
        self._total_priorities = np.zeros(shard_count)
        self._max_priority = 0.0
        self._directory: ShardDirectory = ()
        self._requests: list[_ShardRequest] = []

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        if shards != self._directory:  # a new shard's total is unknown, and its predecessor may never answer
            self._directory, self._requests = shards, []
            self._total_priorities[:] = 0
        if not self._requests:
            incarnations = [incarnation for incarnation in shards if incarnation is not None]
            if len(incarnations) < len(shards):
                return Waiting("replay")
            self._send_requests(batches * self._batch_size, incarnations)
        for part in self._requests:
            if not part.reply.done():
                return Waiting("replay", part.reply)
        parts, self._requests = self._requests, []
        if any(part.reply.exception() for part in parts):
            return Waiting("replay")

        replies = [part.reply.result() for part in parts]
        self._total_priorities[:] = [reply.stats.total_priority for reply in replies]
        self._max_priority = max(reply.stats.max_priority for reply in replies)
        held = sum(reply.stats.held for reply in replies)
        self.held = int(self._total_priorities.sum()) if self._only_interventions else held
        self.starved = not self._total_priorities.any()
        if self.starved:
            return Waiting("actors")
        asked = [part for part in parts if len(part.positions)]
        if asked and all(part.reply.result().columns for part in asked):
            return self._assemble(asked, batches)
        return self.poll(batches, shards)  # those replies only reported the total priorities

    def _send_requests(self, count: int, incarnations: list[int]) -> None:
        """Every shard is asked, even for no samples, so that every total priority stays current."""
        total = self._total_priorities.sum()
        counts = (
            self._rng.multinomial(count, self._total_priorities / total) if total else np.zeros(len(incarnations), int)
        )
        shuffled = np.split(self._rng.permutation(counts.sum()), np.cumsum(counts)[:-1])
        for index, (incarnation, positions) in enumerate(zip(incarnations, shuffled, strict=True)):
            shard = self._connect(index, incarnation)
            request = SampleRequest(len(positions), self._max_priority, only_interventions=self._only_interventions)
            self._requests.append(_ShardRequest(shard, shard.sample(request), positions))

    def _assemble(self, parts: list[_ShardRequest], max_batches: int) -> BatchGroup:
        count = sum(len(part.positions) for part in parts)
        columns: Columns = {}
        for name, first in parts[0].reply.result().columns.items():
            column = np.empty((count, *first.shape[1:]), first.dtype)
            for part in parts:
                column[part.positions] = part.reply.result().columns[name]
            columns[name] = column.reshape(-1, self._batch_size, *first.shape[1:])[:max_batches]
        keys = columns.pop("key").ravel()
        owners = [(part.shard, part.positions[part.positions < len(keys)]) for part in parts]
        return BatchGroup(columns, partial(_update_priorities, owners, keys))


def _update_priorities(owners: list[tuple[Shard, Array]], keys: Array, errors: Array) -> None:
    """Keys go back to the incarnation that issued them, so a restarted shard never sees them."""
    for shard, positions in owners:
        shard.update_priorities(keys[positions], errors.ravel()[positions])


class RolloutSampler:
    """A `BatchSource` whose batch n is rollout n: all the steps taken by the weights with n updates.

    Rollouts stay in replay until they are evicted, so a restarted learner can repeat those since its checkpoint.
    """

    def __init__(self, connect: ConnectToShard, steps: int, first: int) -> None:
        self.starved = False
        self._connect, self._steps, self._rollout = connect, steps, first
        self._directory: ShardDirectory = ()
        self._replies: list[Future[SampleReply]] = []

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        if shards != self._directory:
            self._directory, self._replies = shards, []
        if not self._replies:
            if None in shards:
                return Waiting("replay")
            handles = (self._connect(index, serving) for index, serving in enumerate(shards) if serving is not None)
            self._replies = [shard.sample(SampleRequest(0, 0.0, self._rollout)) for shard in handles]
        for reply in self._replies:
            if not reply.done():
                return Waiting("replay", reply)
        replies, self._replies = self._replies, []
        if any(reply.exception() for reply in replies):
            return Waiting("replay")

        self._rollout += 1
        parts = [reply.result().columns for reply in replies if reply.result().columns]
        if (found := sum(len(part["key"]) for part in parts)) != self._steps:
            warn_of_skipped_rollout(self._rollout, found, self._steps)
            return BatchGroup({})
        return BatchGroup(as_rollout(concatenate(parts)))


def as_rollout(steps: Columns) -> Columns:
    """Makes a group of one batch, in order of stream. `continues` is true where the next row is the episode's next."""
    order = np.lexsort((steps[POSITION], steps[STREAM]))
    columns = {name: column[order] for name, column in steps.items() if name != "key"}
    # The row of a reset takes a position, so an episode's end is a gap too.
    follows = (np.diff(columns.pop(STREAM)) == 0) & (np.diff(columns.pop(POSITION)) == 1)
    columns["continues"] = np.append(follows, False)
    return {name: column[None] for name, column in columns.items()}


def warn_of_skipped_rollout(number: int, found_steps: int, steps: int) -> None:
    logger.warning("rollout %d is skipped: replay holds %d of its %d steps", number, found_steps, steps)
