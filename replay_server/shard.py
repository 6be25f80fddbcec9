"""One replay shard. It accepts each chunk exactly once, and queues it in its log."""

import logging
import struct
from collections import deque
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from volery.common import tensor_file
from volery.common.chunk import FIRST_CLIENT_SLOT, POSITION_COLUMNS, Chunk
from volery.common.replay import TOO_EARLY, RowsReply, RowsRequest, SampleReply, SampleRequest, ShardStats
from volery.common.spec import Array, Columns
from volery.common.storage import Storage
from volery.common.wire import WireError
from volery.replay_server.config import ShardLayout
from volery.replay_server.deduplication import SegmentValues
from volery.replay_server.gather import gather_with_keys, list_steps
from volery.replay_server.ingest import IngestState, WriterOffset
from volery.replay_server.log import LogSegment, WriteAheadLog
from volery.replay_server.ring import RingBuffer

_CHUNK, _DEDUPLICATED_CHUNK, _RETIREMENT, _EVICTED = b"C", b"D", b"R", b"E"  # a log record's first byte
_ACTOR = struct.Struct("<QQ")  # slot, incarnation
_COUNT = struct.Struct("<Q")
_SEGMENTS_PER_RING = 8

logger = logging.getLogger(__name__)


class _Totals(NamedTuple):
    rows: int
    inserted: int
    from_clients: int


class ReplayShard:
    """One shard of the replay buffer. `volery.common.replay.Shard` describes its methods.

    What a method returns is durable only once the log is synced.
    """

    def __init__(
        self, layout: ShardLayout, rng: np.random.Generator, log: WriteAheadLog | None = None, min_incarnation: int = 0
    ):
        """Actors below `min_incarnation` belong to an earlier supervisor, and are retired. Clients outlast it."""
        self.ring = RingBuffer(layout)
        self.ingest = IngestState()
        self._schema = layout.schema
        self._rng = rng
        self._log = log
        self._min_incarnation = min_incarnation
        self._served = 0
        self._damaged = False
        self._segments: deque[tuple[Storage, int]] = deque()  # each with the serial of its first row
        self._segment_values = SegmentValues()
        self._unsynced: deque[tuple[int, _Totals]] = deque()  # each chunk's place in the log, and what came before
        if log:
            self._reload(log)
            self._start_segment(log)
        for slot, offset in list(self.ingest.offsets.items()):
            if offset.incarnation < min_incarnation and slot < FIRST_CLIENT_SLOT:
                self.retire(slot, offset.incarnation)
        self.sync()

    @classmethod
    def compile_kernels(cls, layout: ShardLayout) -> None:
        """On a new installation this takes seconds, which in a first call could be taken for a hang."""
        shard = cls(replace(layout, capacity=2), np.random.default_rng(0))
        rows = {name: field.zeros(3) for name, field in (layout.schema | POSITION_COLUMNS).items()}
        rows |= {"index": np.arange(3), "first": np.arange(3) == 0, "counted": np.arange(3) > 0}
        shard.insert(Chunk(0, 0, 0, rows).encode())
        shard.retire(0, 0)
        shard.update_priorities(shard.sample(SampleRequest(1, 0.0)).columns["key"], np.ones(1))

    def insert(self, data: bytes, after: int | None = None) -> str | None:
        try:
            chunk = Chunk.decode(data)
            chunk.validate(self._schema)
        except WireError as error:
            return str(error)
        min_incarnation = 0 if chunk.is_from_client else self._min_incarnation
        offset = self.ingest.offsets.get(chunk.slot, WriterOffset(min_incarnation))
        if chunk.is_from_client and offset.retired:
            return "this client has said bye, so its id cannot be used again"
        if chunk.incarnation == offset.incarnation and chunk.sequence <= offset.sequence:
            return None
        if chunk.incarnation < max(offset.incarnation + offset.retired, min_incarnation):
            return f"actor {chunk.slot} has been replaced"
        if chunk.is_from_client and (chunk.rows["index"] <= offset.sequence).any():
            data = (chunk := chunk.after(offset.sequence)).encode()
        if after is not None and (offset.incarnation, offset.sequence) < (chunk.incarnation, after):
            return TOO_EARLY
        if self._log:
            self._log_chunk(self._log, chunk, data)
        self._store(chunk)
        self._served += chunk.steps
        if self._log:
            self._rotate_segments(self._log)
        return None

    def sample(self, request: SampleRequest) -> SampleReply:
        ring = self.ring
        ring.max_priority = max(ring.max_priority, request.max_priority)
        stats = self.stats()
        if request.version is not None:
            rows = ring.ready_rows(request.version)
        elif request.keys is not None:
            rows = ring.ready_among(request.keys)
        elif request.only_interventions:
            stats = replace(stats, total_priority=len(rows := ring.ready_interventions()))
            rows = self._rng.choice(rows, request.count) if len(rows) else rows
        else:
            rows = ring.tree.find(self._rng.random(request.count if ring.tree.total else 0))
        self._served += len(rows)
        return SampleReply(gather_with_keys(ring, rows, self._rng) if len(rows) else {}, stats)

    def list_steps(self, first_key: int) -> Columns:
        """A step that is not durable could be learned from, and then be lost together with its actor."""
        return list_steps(self.ring, first_key, self._durable_totals().rows)

    def read_rows(self, request: RowsRequest) -> RowsReply:
        ring = self.ring
        start = max(request.start, ring.oldest)
        rows = np.arange(start, min(ring.end, start + request.max_rows)) % ring.size
        self._served += len(rows)
        columns = {name: column.take(rows, 0) for name, column in ring.columns.items()}
        links = ring.links.previous[rows], ring.links.state[rows], ring.tree.leaves[rows]
        pending_state = ring.links.state[request.pending % ring.size]
        return RowsReply(start, ring.oldest, ring.end, columns, *links, pending_state, ring.max_priority)

    def update_priorities(self, keys: Array, errors: Array) -> None:
        self.ring.prioritize_by_errors(keys, errors)

    def retire(self, slot: int, incarnation: int) -> int:
        offset = self.ingest.offsets.get(slot)
        if offset is None or (offset.incarnation, offset.retired) < (incarnation, True):
            if self._log:
                self._log.append(_RETIREMENT + _ACTOR.pack(slot, incarnation))
            offset = self._retire(slot, incarnation)
        return offset.steps if offset.incarnation == incarnation else 0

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
        """Adds the steps that were evicted before resharding to this shard's count of inserted steps."""
        if self._log:
            self._log.append(_EVICTED + _COUNT.pack(steps))
        self.ingest.inserted += steps

    def stats(self) -> ShardStats:
        ring = self.ring
        return ShardStats(
            self.ingest.inserted,
            ring.held,
            self._served,
            ring.tree.total,
            ring.max_priority,
            ring.bytes,
            self._damaged,
            self.ingest.from_clients,
            self._log.backlog_bytes if self._log else 0,
        )

    def durable_stats(self) -> ShardStats:
        """Counts only the inserted steps that would survive a crash."""
        totals = self._durable_totals()
        return replace(self.stats(), inserted=totals.inserted, from_clients=totals.from_clients)

    def sync(self) -> None:
        if self._log:
            self._log.sync()

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _log_chunk(self, log: WriteAheadLog, chunk: Chunk, data: bytes) -> None:
        if columns := self.ring.layout.deduplicated:
            log.append(_DEDUPLICATED_CHUNK + self._segment_values.shorten(chunk, columns).encode())
        else:
            log.append(_CHUNK + data)
        self._forget_synced()
        self._unsynced.append((log.queued, self._totals()))

    def _totals(self) -> _Totals:
        return _Totals(self.ring.end, self.ingest.inserted, self.ingest.from_clients)

    def _durable_totals(self) -> _Totals:
        self._forget_synced()
        return self._unsynced[0][1] if self._unsynced else self._totals()

    def _forget_synced(self) -> None:
        while self._log and self._unsynced and self._unsynced[0][0] <= self._log.synced:
            self._unsynced.popleft()

    def _offset(self, slot: int, incarnation: int) -> WriterOffset:
        """Returns this actor's offset. A new incarnation takes over the slot, which truncates the old one's
        episodes."""
        offset = self.ingest.offsets.get(slot)
        if offset is None or offset.incarnation < incarnation:
            if offset:
                self.ring.truncate(offset.tails)
            offset = self.ingest.offsets[slot] = WriterOffset(incarnation)
        return offset

    def _store(self, chunk: Chunk) -> None:
        offset = self._offset(chunk.slot, chunk.incarnation)
        offset.advance(chunk)
        self.ring.append(chunk.rows, offset.tails)
        self.ingest.inserted += (steps := chunk.steps)
        self.ingest.from_clients += steps * chunk.is_from_client

    def _retire(self, slot: int, incarnation: int) -> WriterOffset:
        offset = self._offset(slot, incarnation)
        self.ring.truncate(offset.tails)
        offset.retired, offset.tails = True, offset.tails[:0]
        return offset

    def _reload(self, log: WriteAheadLog) -> None:
        """Storing is deterministic, so this rebuilds the same steps under the same serials."""
        for entry in log.read():
            if isinstance(entry, LogSegment):
                self._enter_segment(entry, is_contiguous=entry.first_record == log.records)
            elif entry.startswith(_CHUNK):
                self._store(Chunk.decode(entry[1:]))
            elif entry.startswith(_DEDUPLICATED_CHUNK):
                self._store(self._segment_values.restore(Chunk.decode(entry[1:])))
            elif entry.startswith(_RETIREMENT):
                self._retire(*_ACTOR.unpack(entry[1:]))
            else:
                self.ingest.inserted += _COUNT.unpack(entry[1:])[0]

    def _enter_segment(self, segment: LogSegment, is_contiguous: bool) -> None:
        ingest = IngestState.from_dict(segment.state["book"])
        if not self._segments:
            self.ring, self.ingest = RingBuffer(self.ring.layout, segment.state["serial"]), ingest
        elif not is_contiguous:  # records were lost to damage: keep the true counts, and join no episode across the gap
            for offset in self.ingest.offsets.values():
                self.ring.truncate(offset.tails)
            for offset in ingest.offsets.values():
                offset.tails = offset.tails[:0]
            self.ingest, self._damaged = ingest, True
        self._segments.append((segment.file, self.ring.end))
        self._segment_values = SegmentValues()

    def _start_segment(self, log: WriteAheadLog) -> None:
        file = log.start_segment({"serial": self.ring.end, "book": self.ingest.to_dict()})
        self._segments.append((file, self.ring.end))
        self._segment_values = SegmentValues()

    def _rotate_segments(self, log: WriteAheadLog) -> None:
        if self.ring.end - self._segments[-1][1] > self.ring.layout.capacity // _SEGMENTS_PER_RING:
            self._start_segment(log)
        while len(self._segments) > 1 and self._segments[1][1] <= self.ring.oldest:
            log.delete_after_sync(self._segments.popleft()[0])
