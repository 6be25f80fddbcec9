"""A mirror of replay in the learner's process, from which batches are gathered on the learner's device.

The shards remain the record. The mirror holds their rows under the same serials, and passes priorities on to them, so
it is they that checkpoint those.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from volery.common.replay import BatchGroup, ConnectToShard, DeviceMemory, RowsReply, RowsRequest, ShardDirectory
from volery.common.roles import Waiting
from volery.common.spec import Array
from volery.replay_server.config import ShardLayout
from volery.replay_server.episode_links import NO_ROW, NOT_A_STEP, PENDING, READY
from volery.replay_server.gather import gather_with_keys
from volery.replay_server.ring import RingBuffer

_READ_BYTES = 16 << 20
_BATCHES_PER_PRIORITY_CALL = 64


class MirroredRing(RingBuffer):
    """A copy of one shard's ring buffer, which follows it by a cursor."""

    def __init__(self, layout: ShardLayout, memory: DeviceMemory) -> None:
        super().__init__(replace(layout, compress=False), memory=memory)
        self._pending = np.zeros(0, np.int64)
        self._has_caught_up = False

    def next_request(self) -> RowsRequest:
        return RowsRequest(self.end, max(1, _READ_BYTES // self.layout.row_bytes), self._pending)

    def apply(self, reply: RowsReply) -> bool:
        """Returns whether it has caught up. Until it has, a step's window may reach past its last row."""
        self._evict_until(reply.oldest)
        is_held = (self._pending >= self.oldest) & (self.links.state[self._pending % self.size] == PENDING)
        released = self._pending[is_held & (reply.pending_state == READY)] % self.size
        self.links.state[released] = READY
        self.tree.set(released, self.new_priority)

        serials = np.arange(reply.start, reply.start + len(reply.state))
        self.write_after_end(reply.columns, len(serials))
        rows, is_linked = serials % self.size, reply.previous >= self.oldest
        self.links.previous[rows], self.links.following[rows], self.links.state[rows] = (
            reply.previous,
            NO_ROW,
            reply.state,
        )
        self.links.following[reply.previous[is_linked] % self.size] = serials[is_linked]
        if self._has_caught_up:  # the shard may not have heard of the highest priority yet
            self.tree.set(rows[reply.state == READY], self.new_priority)
        else:
            self.tree.set(rows, reply.priority)
            self.max_priority = max(self.max_priority, reply.max_priority)
        self.end += len(serials)
        self.held += int(np.count_nonzero(reply.state))
        still_pending = self._pending[is_held & (reply.pending_state == PENDING)]
        self._pending = np.concatenate([still_pending, serials[reply.state == PENDING]])
        self._has_caught_up |= self.end == reply.end
        return self.end == reply.end

    def _evict_until(self, oldest: int) -> None:
        """Drops the rows before `oldest`, and each step that has one of them in its stack."""
        serials = np.arange(self.oldest, min(oldest, self.end))
        for _ in range(self.layout.window.stack if len(serials) else 0):
            serials = self.links.following[serials % self.size]
            rows = (serials := serials[serials != NO_ROW]) % self.size
            self.held -= int(np.count_nonzero(self.links.state[rows]))
            self.links.state[rows] = NOT_A_STEP
            self.tree.set(rows, 0.0)
        self.oldest, self.end = oldest, max(oldest, self.end)


class Mirror:
    """A `BatchSource` that samples its copies of the shards as from one buffer. `follow` brings them up to date."""

    def __init__(
        self,
        layouts: Sequence[ShardLayout],
        memory: DeviceMemory,
        connect: ConnectToShard,
        batch_size: int,
        rng: np.random.Generator,
    ) -> None:
        self.starved = False
        self.rings = [MirroredRing(layout, memory) for layout in layouts]
        self._memory, self._connect, self._batch_size, self._rng = memory, connect, batch_size, rng
        self._sources: list[int | None] = [None] * len(layouts)  # the incarnation that each ring is a copy of
        self._replies: dict[int, Future[RowsReply]] = {}
        self._unsent_errors: list[list[tuple[Array, Array]]] = []  # for each batch group and shard: keys and errors
        self._unsent_batches = 0

    @property
    def held(self) -> int:
        return sum(ring.held for ring in self.rings)

    def follow(self, shards: ShardDirectory) -> Waiting | None:
        """Reads the rows that are new. Returns None once every ring is as its shard was after the first such call."""
        if None in shards:
            return Waiting("replay")
        behind = set(self._replies or range(len(self.rings)))
        for index, serving in enumerate(shards):
            if serving != self._sources[index]:
                self._start_over(index, serving)
                behind.add(index)
        for index in behind - self._replies.keys():
            self._request(index)
        for index, reply in list(self._replies.items()):
            if reply.done():
                if reply.exception():  # the supervisor will name a successor
                    self._request(index)
                    return Waiting("replay")
                del self._replies[index]
                if not self.rings[index].apply(reply.result()):
                    self._request(index)
        return next((Waiting("replay", reply) for reply in self._replies.values()), None)

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        totals = np.array([ring.tree.total for ring in self.rings])
        self.starved = not totals.any()
        if self.starved:
            return Waiting("actors")
        counts = self._rng.multinomial(batches * self._batch_size, totals / totals.sum())
        drawn = zip(self.rings, counts, strict=True)
        rng = self._rng
        parts = [gather_with_keys(ring, ring.tree.find(rng.random(count)), rng) for ring, count in drawn if count]
        columns: dict[str, Any] = parts[0]
        owners = np.repeat(np.arange(len(counts)), counts)
        if len(parts) > 1:
            order = self._rng.permutation(len(owners))
            columns = {name: self._memory.merge([part[name] for part in parts], order) for name in columns}
            owners = owners[order]
        update_priorities = partial(self._update_priorities, shards, list(self._sources), owners, columns.pop("key"))
        return BatchGroup(
            {name: x.reshape(batches, -1, *x.shape[1:]) for name, x in columns.items()}, update_priorities
        )

    def _request(self, index: int) -> None:
        serving = self._sources[index]
        assert serving is not None
        self._replies[index] = self._connect(index, serving).read_rows(self.rings[index].next_request())

    def _start_over(self, index: int, serving: int | None) -> None:
        """A restarted shard may have lost rows, and then its serials mean other steps."""
        if self._sources[index] is not None:
            layout = self.rings.pop(index).layout  # which frees its memory first
            self.rings.insert(index, MirroredRing(layout, self._memory))
        self._sources[index], self._unsent_errors = serving, []
        self._replies.pop(index, None)

    def _update_priorities(
        self, shards: ShardDirectory, sources: ShardDirectory, owners: Array, keys: Array, errors: Array
    ) -> None:
        if sources != self._sources:  # a ring has started over since the keys were drawn
            return
        by_shard = [(keys[owners == index], errors.ravel()[owners == index]) for index in range(len(self.rings))]
        for ring, part in zip(self.rings, by_shard, strict=True):
            ring.prioritize_by_errors(*part)
        highest = max(ring.max_priority for ring in self.rings)
        for ring in self.rings:
            ring.max_priority = highest
        self._unsent_errors.append(by_shard)
        self._unsent_batches += len(errors)
        if self._unsent_batches >= _BATCHES_PER_PRIORITY_CALL:
            for index, serving in enumerate(shards):
                if serving is not None:
                    parts = zip(*(group[index] for group in self._unsent_errors), strict=True)
                    self._connect(index, serving).update_priorities(*map(np.concatenate, parts))
            self._unsent_errors, self._unsent_batches = [], 0


class MirrorSampler:
    """A `BatchSource` that samples a mirror, once that has read the steps which the run has stored."""

    def __init__(self, mirror: Mirror, stored_steps: Callable[[], int]) -> None:
        self.starved = False
        self._mirror, self._stored_steps = mirror, stored_steps
        self._read: tuple[int, ShardDirectory] | None = None  # the run's state when the last reading began
        self._is_reading = False

    @property
    def held(self) -> int:
        return self._mirror.held

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        if not self._is_reading and (self.starved or self._read != (self._stored_steps(), shards)):
            self._is_reading, self._read = True, (self._stored_steps(), shards)
        if self._is_reading and (waiting := self._mirror.follow(shards)):
            return waiting
        self._is_reading = False
        group, self.starved = self._mirror.poll(batches, shards), self._mirror.starved
        return group
