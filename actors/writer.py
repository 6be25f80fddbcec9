"""Writing steps to replay: they become rows, are routed to a shard, and are sent until they are acknowledged."""

import itertools
from collections import defaultdict, deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from volery.actors.interventions import IS_INTERVENTION, executed_actions
from volery.actors.step_result import StepResult
from volery.common.chunk import MAX_ENVS, Chunk, concatenate
from volery.common.replay import (
    INFO_PREFIX,
    INTERVENED,
    POSITION,
    STREAM,
    TOO_EARLY,
    ConnectToShard,
    SampleWindow,
    ShardDirectory,
)
from volery.common.roles import Waiting
from volery.common.spec import Array, ArraySpec, Columns

_MIN_ENVS_PER_SHARD = 16
_MAX_IN_FLIGHT = 8
_SHARD = "shard"


class RowWriter:
    """Turns step results into rows, as `volery.common.chunk` describes them."""

    def __init__(self, count: int, extras: Mapping[str, ArraySpec] | None = None, incarnation: int = 0) -> None:
        self._extras = extras or {}
        self._streams = incarnation * MAX_ENVS + np.arange(count)
        self._envs = np.arange(count, dtype=np.uint16)
        self._index = np.zeros(count, np.int64)
        self._not_first = np.zeros(count, bool)
        self._versions = np.zeros(count, np.int64)

    def rows(self, result: StepResult, actions: Array, version: int, from_policy: Columns | None = None) -> Columns:
        """Returns the rows of one vector step: its steps, and then a `first` row for each episode that began."""
        count, stored = len(self._envs), result.stored
        if self._versions[0] != version:
            self._versions = np.full(count, version, np.int64)
        steps = {
            **result.final_obs,
            "action": actions,
            "reward": result.reward.astype(np.float32),
            "terminated": result.terminated,
            "truncated": result.truncated,
            "version": self._versions,
            "env": self._envs,
            "index": self._index,
            "first": self._not_first,
            "counted": stored,
        }
        if self._extras:
            steps |= self._extra_columns(result, from_policy or {})
        if IS_INTERVENTION in result.info:
            steps["action"], intervened = executed_actions(result.info, actions)
            steps |= {INTERVENED: intervened} if INTERVENED in steps else {}
        self._index = self._index + stored
        if result.is_uneventful or (stored.all() and not result.is_first.any()):
            return steps
        reset_envs, stepped = result.is_first.nonzero()[0], stored.nonzero()[0]
        available = {**result.obs, "env": self._envs, "index": self._index, "first": result.is_first}
        self._index = self._index + result.is_first
        order = np.concatenate([stepped, reset_envs])
        rows = {name: column.take(order, 0) for name, column in steps.items()}
        for name, column in rows.items():
            column[len(stepped) :] = available[name].take(reset_envs, 0) if name in available else 0
        return rows

    def _extra_columns(self, result: StepResult, from_policy: Columns) -> Columns:
        available = from_policy | {STREAM: self._streams, POSITION: self._index}
        columns = {
            name: available[name] if name in available else field.zeros(len(self._envs))
            for name, field in self._extras.items()
        }
        for key, values in result.info.items():
            if INFO_PREFIX + key in columns:
                np.copyto(columns[INFO_PREFIX + key], values, "same_kind", where=np.isfinite(values))
        return columns


def as_context(rows: Columns) -> Columns:
    """Marks rows as context, which a shard uses to complete windows but does not count or sample."""
    return rows | {"counted": np.zeros_like(rows["counted"])}


def steps_per_shard_visit(window: SampleWindow, shard_capacity: int, envs: int) -> int:
    """How many vector steps an actor sends to one shard before it moves on.

    That should be many compared with the context rows that each move repeats, and few compared with a shard's capacity.
    """
    context = window.stack + window.horizon - 1
    return max(window.horizon, min(max(256, 64 * context), shard_capacity // (16 * envs)))


class ShardRouter:
    """Routes all of an actor's rows to one shard for `visit_steps` vector steps, and then to the next shard.

    A window never spans shards. So the new shard is first sent the frames that its first steps show, and the old one
    is sent the steps that complete its last windows: both as context, which is neither counted nor sampled. Each
    visit is a chunk of its own, oldest first.
    """

    def __init__(self, shard_count: int, first_shard: int, window: SampleWindow, visit_steps: int) -> None:
        self._shard_count = shard_count
        self._visit = first_shard  # rises by one with each move
        self._window = window
        self._visit_steps = visit_steps
        self._steps_in_visit = 0
        self._trailing_steps = 0  # vector steps that the previous shard still needs
        self._current: list[Columns] = []
        self._recent: deque[list[Columns]] = deque(maxlen=window.stack)
        self._pending: defaultdict[int, list[Columns]] = defaultdict(list)  # by visit

    def add(self, rows: Columns, completes_step: bool) -> None:
        """Takes one vector step's rows, or the next part of them."""
        if self._steps_in_visit >= self._visit_steps and self._shard_count > 1:
            self._next_shard()
        if self._trailing_steps:
            self._pending[self._visit - 1].append(as_context(rows))
        self._pending[self._visit].append(rows)
        self._current.append(rows)
        if completes_step:
            self._recent.append(self._current)
            self._current = []
            self._steps_in_visit += 1
            self._trailing_steps = max(0, self._trailing_steps - 1)

    def drain(self) -> list[tuple[int, Columns]]:
        """Returns the pending rows with their shards, in the order in which to send them."""
        drained = [(visit % self._shard_count, concatenate(self._pending[visit])) for visit in sorted(self._pending)]
        self._pending.clear()
        return drained

    def _next_shard(self) -> None:
        self._visit += 1
        self._steps_in_visit, self._trailing_steps = 0, self._window.horizon - 1
        self._pending[self._visit] += [as_context(rows) for step in self._recent for rows in step]


class EnvRouter:
    """Routes each of an actor's environments to one shard for good, so that every step goes to all shards at once."""

    def __init__(self, shard_count: int, first_shard: int) -> None:
        self._shard_count, self._first_shard = shard_count, first_shard
        self._pending: list[Columns] = []

    def add(self, rows: Columns, completes_step: bool) -> None:
        self._pending.append(rows)

    def drain(self) -> list[tuple[int, Columns]]:
        if not self._pending:
            return []
        rows, self._pending = concatenate(self._pending), []
        return _by_shard(
            rows, (rows["env"].astype(np.int32) + self._first_shard) % self._shard_count, self._shard_count
        )


class EpisodeRouter:
    """Routes each episode to one shard, and an environment's next episode to the next shard."""

    def __init__(self, shard_count: int, first_shard: int, envs: int) -> None:
        self._shard_count = shard_count
        self._shards = (first_shard + np.arange(envs)) % shard_count
        self._pending: list[Columns] = []

    def add(self, rows: Columns, completes_step: bool) -> None:
        shards, began = self._shards[rows["env"]], rows["env"][rows["first"]]
        shards[rows["first"]] = self._shards[began] = (self._shards[began] + 1) % self._shard_count
        self._pending.append(rows | {_SHARD: shards})

    def drain(self) -> list[tuple[int, Columns]]:
        if not self._pending:
            return []
        rows, self._pending = concatenate(self._pending), []
        return _by_shard(rows, rows.pop(_SHARD), self._shard_count)


def _by_shard(rows: Columns, shards: Array, count: int) -> list[tuple[int, Columns]]:
    parts = ((shard, np.flatnonzero(shards == shard)) for shard in range(count))
    return [(shard, {name: x.take(at, 0) for name, x in rows.items()}) for shard, at in parts if len(at)]


Router = ShardRouter | EnvRouter | EpisodeRouter


def make_router(shard_count: int, slot: int, window: SampleWindow, capacity: int, envs: int) -> Router:
    """With few environments for each shard, dividing them would fill the shards unevenly."""
    if window.hindsight:
        return EpisodeRouter(shard_count, slot, envs)
    if shard_count > 1 and envs >= _MIN_ENVS_PER_SHARD * shard_count:
        return EnvRouter(shard_count, slot)
    return ShardRouter(shard_count, slot, window, steps_per_shard_visit(window, capacity // shard_count, envs))


class ChunkRefused(RuntimeError):
    """A shard will not store a chunk, however often it is sent."""


@dataclass
class _Delivery:
    shard: int
    sequence: int
    data: bytes
    steps: int
    attempt: tuple[int, Future[str | None]] | None = None
    """The shard's incarnation that it was sent to, and the reply."""
    is_stored: bool = False


class ChunkSender:
    """Sends chunks to shards, several at a time, and retries each until it is acknowledged.

    A shard must store an actor's chunks in order, and recognises a retry by its sequence number. Calls may overtake
    one another, so each names the chunk before it that is still on its way. A chunk is retried only at its own shard or
    that shard's successor. The queue needs no limit, because an actor takes more steps only as earlier ones arrive.
    """

    def __init__(self, slot: int, incarnation: int, connect: ConnectToShard) -> None:
        self.acknowledged = 0
        """The steps of the chunks that are stored, and that have no unstored one before them."""
        self.queued_bytes = 0
        self._slot = slot
        self._incarnation = incarnation
        self._connect = connect
        self._sequence = 0
        self._queue: deque[_Delivery] = deque()

    def put(self, shard: int, rows: Columns, sequence: int | None = None) -> None:
        """By default, chunks are numbered from 0."""
        self._sequence = self._sequence if sequence is None else sequence
        chunk = Chunk(self._slot, self._incarnation, self._sequence, rows)
        self._queue.append(_Delivery(shard, self._sequence, chunk.encode(), chunk.steps))
        self._sequence += 1
        self.queued_bytes += len(self._queue[-1].data)

    def pump(self, shards: ShardDirectory) -> Waiting | None:
        """Sends what can be sent without blocking. Returns None once every chunk is acknowledged."""
        while self._queue:
            unstored: dict[int, int] = {}  # for each shard, the last chunk so far that it may not have
            for delivery in itertools.islice(self._queue, _MAX_IN_FLIGHT):
                if not self._send(delivery, shards[delivery.shard], unstored.get(delivery.shard)):
                    unstored[delivery.shard] = delivery.sequence
            if not (first := self._queue[0]).is_stored:
                return Waiting("replay", first.attempt[1] if first.attempt else None)
            while self._queue and self._queue[0].is_stored:
                delivery = self._queue.popleft()
                self.acknowledged += delivery.steps
                self.queued_bytes -= len(delivery.data)
        return None

    def _send(self, delivery: _Delivery, serving: int | None, after: int | None) -> bool:
        """Returns whether the chunk is stored."""
        if delivery.is_stored:
            return True
        if serving is None:
            delivery.attempt = None
            return False
        if delivery.attempt is None or delivery.attempt[0] != serving:
            delivery.attempt = serving, self._connect(delivery.shard, serving).insert(delivery.data, after)
        reply = delivery.attempt[1]
        if not reply.done():
            return False
        if reply.exception() or reply.result() == TOO_EARLY:
            # It is sent again only once the chunk before it is stored, or it would only be turned away again.
            delivery.attempt = delivery.attempt if after is not None else None
            return False
        if refusal := reply.result():
            raise ChunkRefused(f"shard {delivery.shard} refused a chunk: {refusal}")
        delivery.is_stored = True
        return True
