"""A shard's write-ahead log: append-only segments of checksummed, compressed records.

A segment is `<incarnation>-<number>.log`. Its first record is a header, which says how many records came before it
and holds the shard's ingest state at that point, so older segments can be deleted. See docs/run-folder.md.
"""

import itertools
import logging
import re
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgpack
import zstandard

from volery.common.errors import RunFailed
from volery.common.futures import start_call
from volery.common.storage import Appender, Storage

FORMAT = 2
"""Format 1 lacks one kind of record, and is read as it is."""
_FRAME = struct.Struct("<II")  # the length and CRC-32 of the compressed record
_SEGMENT_NAME = re.compile(r"([0-9]+)-([0-9]+)\.log")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LogSegment:
    """One file of the log, with the contents of its header."""

    file: Storage
    first_record: int
    state: dict[str, Any]


class WriteAheadLog:
    """A shard's log. Opening it takes it over: from then on its previous writer can acknowledge nothing.

    Changes are only queued. `sync`, which another thread may call, carries them out in order.
    """

    def __init__(self, folder: Storage, incarnation: int) -> None:
        self.records = 0
        self.queued = self.synced = 0
        """How many changes have been queued, and how many of those are durable."""
        self._queued_bytes = self._synced_bytes = 0
        self._folder = folder.claim(".", incarnation)
        self._names = (f"{incarnation}-{number:06d}.log" for number in itertools.count())
        self._queue: deque[bytes | Callable[[], None]] = deque()
        self._file: Appender | None = None
        self._deletion: Future[None] | None = None
        self._compressor = zstandard.ZstdCompressor(level=1)

    @property
    def backlog_bytes(self) -> int:
        return self._queued_bytes - self._synced_bytes

    def read(self) -> Iterator[LogSegment | bytes]:
        """Yields each segment, followed by its records. A record that is torn or damaged ends its segment."""
        segments = list(self._segments())
        for position, segment in enumerate(segments):
            # A replaced writer may have appended more, but it acknowledged nothing that its successor did not read.
            stop = min((other.first_record for other in segments[position + 1 :]), default=None)
            if stop is not None and segment.first_record >= stop:
                segment.file.delete()
                continue
            yield segment
            self.records = segment.first_record
            records = _records(segment.file)
            next(records)
            for record in records:
                yield record
                self.records += 1
                if self.records == stop:
                    break
            if stop is None:  # its writer may have been killed before a sync, and a retry will be acknowledged
                segment.file.sync()
            elif self.records < stop:
                logger.warning("%s is damaged: its last %d records are lost", segment.file, stop - self.records)

    def start_segment(self, state: dict[str, Any]) -> Storage:
        file = self._folder / next(self._names)
        self.after_sync(partial(self._open, file))
        self._enqueue(msgpack.packb({"format": FORMAT, "first_record": self.records, "state": state}))
        return file

    def append(self, record: bytes) -> None:
        self._enqueue(record)
        self.records += 1

    def after_sync(self, action: Callable[[], None]) -> None:
        """Calls `action` once everything that is queued now is durable."""
        self._enqueue(action)

    def delete_after_sync(self, segment: Storage) -> None:
        self.after_sync(partial(self._start_deleting, segment))

    def sync(self) -> None:
        """Makes the queued changes durable: they survive a crash of the machine, and any successor will read them."""
        changes = [self._queue.popleft() for _ in range(len(self._queue))]
        frames: list[bytes] = []
        for change in changes:
            if isinstance(change, bytes):
                data = self._compressor.compress(change)
                frames += _FRAME.pack(len(data), zlib.crc32(data)), data
            else:
                self._write(frames)
                change()
        self._write(frames)
        self._synced_bytes += sum(len(change) for change in changes if isinstance(change, bytes))
        self.synced += len(changes)

    def close(self) -> None:
        """What is still queued was never acknowledged, and is dropped."""
        if self._file:
            self._file.close()
        if self._deletion:
            self._deletion.exception()

    def _start_deleting(self, segment: Storage) -> None:
        """No acknowledgement waits for a bucket to delete. They go in order, as a gap would look like damage."""
        if self._deletion:
            self._deletion.result()
        self._deletion = start_call(segment.delete, segment.is_remote)
        if self._deletion.done():
            self._deletion.result()

    def _enqueue(self, change: bytes | Callable[[], None]) -> None:
        self._queued_bytes += len(change) if isinstance(change, bytes) else 0
        self._queue.append(change)
        self.queued += 1

    def _open(self, file: Storage) -> None:
        if self._file:
            self._file.close()
        self._file = file.appender(is_new=True)

    def _write(self, frames: list[bytes]) -> None:
        if frames:
            assert self._file, "no segment is open"
            self._file.append(b"".join(frames), durable=True)
            frames.clear()

    def _segments(self) -> Iterator[LogSegment]:
        names = filter(None, (_SEGMENT_NAME.fullmatch(file.name) for file in self._folder.iterdir()))
        for name in sorted(names, key=lambda name: (int(name[1]), int(name[2]))):
            file = self._folder / name[0]
            if not file.stat().st_size:  # its writer was killed before the header was on disk
                file.delete()
            elif (record := next(_records(file), None)) is None:
                logger.warning("%s has no readable header and is skipped", file)
            elif (header := msgpack.unpackb(record))["format"] > FORMAT:
                raise RunFailed(f"{file} has format {header['format']}, which needs a newer Volery.")
            else:
                yield LogSegment(file, header["first_record"], header["state"])


def _records(file: Storage) -> Iterator[bytes]:
    decompressor = zstandard.ZstdDecompressor()
    size = file.stat().st_size
    with file.open("rb") as stream:
        while len(frame := stream.read(_FRAME.size)) == _FRAME.size:
            length, checksum = _FRAME.unpack(frame)
            if not 0 < length <= size or zlib.crc32(data := stream.read(length)) != checksum:
                logger.warning("%s is cut off at a torn or damaged record", file)
                return
            yield decompressor.decompress(data)
