"""One replay shard. It accepts each chunk exactly once, and queues it in its log."""

import logging
import struct
from collections import deque
from dataclasses import replace
from functools import partial

import numpy as np

from volery.common import tensor_file
from volery.common.chunk import PLACEMENT, Chunk
from volery.common.replay import Request, Samples, ShardStats
from volery.common.spec import Array
from volery.common.storage import Storage
from volery.common.wire import WireError
from volery.replay_server.book import Book, Mark
from volery.replay_server.config import Layout
from volery.replay_server.gather import gather
from volery.replay_server.log import Log, Segment
from volery.replay_server.ring import Ring

_CHUNK, _RETIREMENT, _EVICTED = b"C", b"R", b"E"  # a log record's first byte
_ACTOR = struct.Struct("<QQ")  # slot, incarnation
_COUNT = struct.Struct("<Q")
_SEGMENTS_PER_RING = 8
_SMALLEST_ERROR = 1e-6  # so that every step keeps some chance

logger = logging.getLogger(__name__)


class ReplayShard:
    """The methods are described on `volery.common.replay.Shard`. An answer holds only once the log is synced."""

    def __init__(self, layout: Layout, rng: np.random.Generator, log: Log | None = None, min_incarnation: int = 0):
        """Actors below `min_incarnation` belong to an earlier supervisor, and are retired."""
        self.ring = Ring(layout)
        self.book = Book()
        self._schema = layout.schema
        self._rng = rng
        self._log = log
        self._min_incarnation = min_incarnation
        self._served = 0
        self._damaged = False
        self._segments: deque[tuple[Storage, int]] = deque()  # each with the serial of its first row
        if log:
            self._reload(log)
            self._start_segment(log)
        for slot, mark in list(self.book.marks.items()):
            if mark.incarnation < min_incarnation:
                self.retire(slot, mark.incarnation)
        self.sync()

    @classmethod
    def compile_kernels(cls, layout: Layout) -> None:
        """On a new installation this takes seconds, which in a first call could be taken for a hang."""
        shard = cls(replace(layout, capacity=2), np.random.default_rng(0))
        rows = {name: field.zeros(3) for name, field in (layout.schema | PLACEMENT).items()}
        rows |= {"index": np.arange(3), "first": np.arange(3) == 0, "counted": np.arange(3) > 0}
        shard.insert(Chunk(0, 0, 0, rows).encode())
        shard.retire(0, 0)
        shard.reprioritize(shard.sample(Request(1, 0.0)).columns["key"], np.ones(1))

    def insert(self, data: bytes) -> str | None:
        try:
            chunk = Chunk.decode(data)
            chunk.validate(self._schema)
        except WireError as error:
            return str(error)
        mark = self.book.marks.get(chunk.slot, Mark(self._min_incarnation))
        if chunk.incarnation == mark.incarnation and chunk.sequence <= mark.sequence:
            return None
        if chunk.incarnation < max(mark.incarnation + mark.retired, self._min_incarnation):
            return f"actor {chunk.slot} has been replaced"
        if self._log:
            self._log.append(_CHUNK + data)
        self._store(chunk)
        self._served += chunk.steps
        if self._log:
            self._rotate(self._log)
        return None

    def sample(self, request: Request) -> Samples:
        ring = self.ring
        ring.max_priority = max(ring.max_priority, request.max_priority)
        if request.version is not None:
            rows = ring.ready_rows(request.version)
        else:
            rows = ring.tree.find(self._rng.random(request.count if ring.tree.total else 0))
        if not len(rows):
            return Samples({}, self.stats())
        self._served += len(rows)
        drawn = {"key": ring.serials(rows), "priority": ring.tree.leaves[rows].astype(np.float32)}
        return Samples(gather(ring, rows) | drawn, self.stats())

    def reprioritize(self, keys: Array, errors: Array) -> None:
        magnitudes = np.abs(errors, dtype=np.float64) + _SMALLEST_ERROR
        self.ring.prioritize(keys, magnitudes**self.ring.layout.priority_exponent)

    def retire(self, slot: int, incarnation: int) -> int:
        mark = self.book.marks.get(slot)
        if mark is None or (mark.incarnation, mark.retired) < (incarnation, True):
            if self._log:
                self._log.append(_RETIREMENT + _ACTOR.pack(slot, incarnation))
            mark = self._retire(slot, incarnation)
        return mark.steps if mark.incarnation == incarnation else 0

    def save(self, file: Storage | None) -> None:
        if self._log and file:
            serials = self.ring.ready_serials()
            priorities = self.ring.tree.leaves[serials % self.ring.size].astype(np.float32)
            tensors = {"serials": serials, "priorities": priorities, "max": np.array([self.ring.max_priority])}
            self._log.after_sync(partial(file.write, tensor_file.encode(tensors, {"format": "2"})))

    def load_priorities(self, file: Storage) -> None:
        """Steps that arrived after the file was saved count as new."""
        if self._damaged:  # the serials after the gap have shifted
            return
        try:
            saved, metadata = tensor_file.read(file)
            tensor_file.require_checksum(metadata, int(metadata["format"]))
        except (KeyError, ValueError) as error:
            logger.warning("%s is damaged (%s), so every step counts as new", file, error)
            return
        serials = self.ring.ready_serials()
        self.ring.prioritize(serials, np.full(len(serials), self.ring.layout.new_priority or saved["max"][0]))
        self.ring.prioritize(saved["serials"], saved["priorities"])

    def count_evicted(self, steps: int) -> None:
        """Take over the count of steps that the shards which this one replaces had evicted."""
        if self._log:
            self._log.append(_EVICTED + _COUNT.pack(steps))
        self.book.inserted += steps

    def stats(self) -> ShardStats:
        ring = self.ring
        return ShardStats(
            self.book.inserted, ring.held, self._served, ring.tree.total, ring.max_priority, ring.bytes, self._damaged
        )

    def sync(self) -> None:
        if self._log:
            self._log.sync()

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _mark(self, slot: int, incarnation: int) -> Mark:
        """The mark of this actor, which takes over the slot if it is new."""
        mark = self.book.marks.get(slot)
        if mark is None or mark.incarnation < incarnation:
            if mark:
                self.ring.truncate(mark.tails)
            mark = self.book.marks[slot] = Mark(incarnation)
        return mark

    def _store(self, chunk: Chunk) -> None:
        mark = self._mark(chunk.slot, chunk.incarnation)
        mark.advance(chunk)
        self.ring.append(chunk.rows, mark.tails)
        self.book.inserted += chunk.steps

    def _retire(self, slot: int, incarnation: int) -> Mark:
        mark = self._mark(slot, incarnation)
        self.ring.truncate(mark.tails)
        mark.retired, mark.tails = True, mark.tails[:0]
        return mark

    def _reload(self, log: Log) -> None:
        """Storing is deterministic, so this rebuilds the same steps under the same serials."""
        for entry in log.read():
            if isinstance(entry, Segment):
                self._enter(entry, follows_on=entry.first_record == log.records)
            elif entry.startswith(_CHUNK):
                self._store(Chunk.decode(entry[1:]))
            elif entry.startswith(_RETIREMENT):
                self._retire(*_ACTOR.unpack(entry[1:]))
            else:
                self.book.inserted += _COUNT.unpack(entry[1:])[0]

    def _enter(self, segment: Segment, follows_on: bool) -> None:
        book = Book.from_plain(segment.state["book"])
        if not self._segments:
            self.ring, self.book = Ring(self.ring.layout, segment.state["serial"]), book
        elif not follows_on:  # records were lost to damage: keep the true accounts, and join no episode across the gap
            for mark in self.book.marks.values():
                self.ring.truncate(mark.tails)
            for mark in book.marks.values():
                mark.tails = mark.tails[:0]
            self.book, self._damaged = book, True
        self._segments.append((segment.file, self.ring.end))

    def _start_segment(self, log: Log) -> None:
        file = log.start_segment({"serial": self.ring.end, "book": self.book.to_plain()})
        self._segments.append((file, self.ring.end))

    def _rotate(self, log: Log) -> None:
        if self.ring.end - self._segments[-1][1] > self.ring.layout.capacity // _SEGMENTS_PER_RING:
            self._start_segment(log)
        while len(self._segments) > 1 and self._segments[1][1] <= self.ring.oldest:
            log.after_sync(self._segments.popleft()[0].delete)
