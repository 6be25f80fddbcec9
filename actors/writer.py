"""Writing steps to replay: they become rows, are routed to a shard, and are sent until they are acknowledged."""

from collections import defaultdict, deque
from collections.abc import Mapping
from concurrent.futures import Future

import numpy as np

from volery.actors.step_result import StepResult
from volery.common.chunk import MAX_ENVS, Chunk, concatenate
from volery.common.replay import INFO_PREFIX, POSITION, STREAM, ConnectToShard, SampleWindow, ShardDirectory
from volery.common.roles import Waiting
from volery.common.spec import Array, ArraySpec, Columns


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
        count = len(self._envs)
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
            "counted": result.stepped,
        }
        if self._extras:
            steps |= self._extra_columns(result, from_policy or {})
        self._index = self._index + result.stepped
        if np.count_nonzero(result.stepped) == count and not np.count_nonzero(result.is_first):  # quicker than all, any
            return steps
        reset_envs, stepped = result.is_first.nonzero()[0], result.stepped.nonzero()[0]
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
        for env, key, value in result.info:
            if INFO_PREFIX + key in columns:
                columns[INFO_PREFIX + key][env] = value
        return columns


def select_rows(rows: Columns, selection: Array | slice) -> Columns:
    return {name: column[selection] for name, column in rows.items()}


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
    visit is a chunk of its own, oldest first, so whenever an actor dies the shards hold its streams without a gap.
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


class ChunkSender:
    """Sends chunks to shards, and retries each until it is acknowledged.

    One chunk is in flight at a time, so a shard sees them in order, and can recognise a retry by its sequence number. A
    chunk is retried only at its own shard or that shard's successor. The queue needs no limit, because the supervisor
    raises the step quota only as earlier steps are acknowledged.
    """

    def __init__(self, slot: int, incarnation: int, connect: ConnectToShard) -> None:
        self.acknowledged = 0
        self._slot = slot
        self._incarnation = incarnation
        self._connect = connect
        self._sequence = 0
        self._queue: deque[tuple[int, bytes, int]] = deque()  # shard, chunk, steps
        self._in_flight: tuple[int, Future[str | None]] | None = None  # the shard's incarnation, and its reply

    def put(self, shard: int, rows: Columns) -> None:
        chunk = Chunk(self._slot, self._incarnation, self._sequence, rows)
        self._sequence += 1
        self._queue.append((shard, chunk.encode(), chunk.steps))

    def pump(self, shards: ShardDirectory) -> Waiting | None:
        """Sends what can be sent without blocking. Returns None once every chunk is acknowledged."""
        while self._queue:
            shard, data, steps = self._queue[0]
            if (serving := shards[shard]) is None:
                return Waiting("replay")
            if self._in_flight is None or self._in_flight[0] != serving:
                self._in_flight = serving, self._connect(shard, serving).insert(data)
            reply = self._in_flight[1]
            if not reply.done():
                return Waiting("replay", reply)
            self._in_flight = None
            if reply.exception():
                return Waiting("replay")
            if refusal := reply.result():
                raise RuntimeError(f"shard {shard} refused a chunk: {refusal}")
            self._queue.popleft()
            self.acknowledged += steps
        return None
