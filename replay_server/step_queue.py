"""Replay as a queue: the batch source that hands out each stored step once, those of the oldest weights first."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from volery.common.chunk import MAX_ENVS, concatenate, select_rows
from volery.common.replay import (
    STEP_NUMBER,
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
from volery.replay_server.samplers import as_rollout, warn_of_skipped_rollout

_NUMBER_BITS = 40  # an actor takes fewer steps than that, and a run has fewer actors than fit in the other bits
_SHARD = "shard"


@dataclass(frozen=True)
class Cursor:
    """The steps that have been handed out. They are named by actor and number, which resharding does not change."""

    ranges: Array
    """[ranges, 3], sorted: an actor's incarnation, a first step number, and the number after the last.

    An actor has one range, unless its chunks are arriving out of order, or one of them was lost.
    """

    def has(self, actors: Array, numbers: Array) -> Array:
        known = np.union1d(self.ranges[:, 0], actors)
        edges = (np.searchsorted(known, self.ranges[:, :1]) << _NUMBER_BITS) + self.ranges[:, 1:]
        steps = (np.searchsorted(known, actors) << _NUMBER_BITS) + numbers
        is_inside: Array = np.searchsorted(edges.ravel(), steps, "right") % 2 == 1
        return is_inside

    def with_steps(self, actors: Array, numbers: Array) -> Self:
        """Adds steps that it does not have."""
        if not len(actors):
            return self
        ranges = np.concatenate([self.ranges, np.stack([actors, numbers, numbers + 1], axis=1)])
        owner, start, stop = ranges[np.lexsort((ranges[:, 1], ranges[:, 0]))].T
        is_gap = (owner[1:] != owner[:-1]) | (start[1:] != stop[:-1])
        first, last = np.append(True, is_gap), np.append(is_gap, True)
        return type(self)(np.stack([owner[first], start[first], stop[last]], axis=1))


class QueueSampler:
    """A `BatchSource` whose batches are rollouts of the steps that it has not handed out yet.

    For each rollout it has the shards list their steps, chooses among them, and then fetches the chosen ones. It lists
    only once the rollout is due, so it sees every step that has been acknowledged. The bound on the policy lag rests
    on that, and so does the conclusion that steps which it does not find are lost.
    """

    def __init__(self, connect: ConnectToShard, steps: int, first: int, cursor: Array | None) -> None:
        """`cursor` is that of the batch group before the rollout `first`."""
        self.starved = False
        self._connect, self._steps, self._rollout = connect, steps, first
        self._cursor = Cursor(np.zeros((0, 3), np.int64) if cursor is None else cursor)
        self._directory: ShardDirectory = ()
        self._starts: list[int] = []  # for each shard, a key below which every step has been handed out
        self._lists: list[Future[Columns]] = []
        self._fetches: list[Future[SampleReply]] = []

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        if shards != self._directory:  # a restarted shard may use its predecessor's last keys for other steps
            self._directory, self._starts, self._lists, self._fetches = shards, [0] * len(shards), [], []
        if None in shards:
            return Waiting("replay")
        if not (self._lists or self._fetches):
            self._lists = [self._shard(index).list_steps(start) for index, start in enumerate(self._starts)]
        replies: list[Future[Any]] = [*self._lists, *self._fetches]
        for reply in replies:
            if not reply.done():
                return Waiting("replay", reply)
        lists, fetches, self._lists, self._fetches = self._lists, self._fetches, [], []
        if any(reply.exception() for reply in replies):
            return Waiting("replay")
        if fetches:
            return self._assemble([reply.result().columns for reply in fetches])
        chosen = self._choose([reply.result() for reply in lists])
        if (found := len(chosen["key"])) < self._steps:
            warn_of_skipped_rollout(self._rollout + 1, found, self._steps)
            return BatchGroup({}, cursor=self._hand_out(chosen))
        self._fetches = [
            self._shard(index).sample(SampleRequest(0, 0.0, keys=chosen["key"][chosen[_SHARD] == index]))
            for index in np.unique(chosen[_SHARD]).tolist()
        ]
        return self.poll(batches, shards)

    def _shard(self, index: int) -> Shard:
        incarnation = self._directory[index]
        assert incarnation is not None
        return self._connect(index, incarnation)

    def _choose(self, lists: list[Columns]) -> Columns:
        """Among steps of one version, an actor's stay together, so that its environments' segments are long."""
        waiting = []
        for index, listed in enumerate(lists):
            is_new = ~self._cursor.has(*_names(listed))
            if len(keys := listed["key"]):
                self._starts[index] = int(keys[is_new].min(initial=keys[-1] + 1))
            waiting.append(select_rows(listed | {_SHARD: np.full(len(keys), index)}, is_new))
        steps = concatenate(waiting)
        actors, numbers = _names(steps)
        return select_rows(steps, np.lexsort((numbers, actors, steps["version"]))[: self._steps])

    def _assemble(self, parts: list[Columns]) -> BatchGroup | Waiting:
        if sum(len(part["key"]) for part in parts if part) < self._steps:  # some were evicted after they were listed
            return Waiting("replay")
        columns = concatenate(parts)
        lag = max(0, self._rollout - int(columns["version"].min()))  # after a restart, the steps can be the newer
        cursor = self._hand_out(columns)
        del columns[STEP_NUMBER]
        return BatchGroup(as_rollout(columns), cursor=cursor, metrics={"policy_lag_updates": lag})

    def _hand_out(self, steps: Columns) -> Array:
        self._rollout += 1
        self._cursor = self._cursor.with_steps(*_names(steps))
        return self._cursor.ranges


def _names(steps: Columns) -> tuple[Array, Array]:
    """Each step's actor, by its incarnation, and its number."""
    return steps[STREAM] // MAX_ENVS, steps[STEP_NUMBER]
