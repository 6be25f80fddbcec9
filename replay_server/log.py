"""A shard's log: append-only segments of checksummed, compressed records.

A segment is `<incarnation>-<number>.log`. Its first record is a header, which says how many records came before it
and holds the shard's accounts at that point, so older segments can be deleted. See docs/run-folder.md.
"""

import logging
import os
import struct
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedWriter
from pathlib import Path
from typing import Any

import msgpack
import zstandard

from volery.common.errors import RunFailed
from volery.common.files import sync_folder, writing

FORMAT = 1
SYNC_SECONDS = 4.0
_FRAME = struct.Struct("<II")  # the length and CRC-32 of the compressed record

logger = logging.getLogger(__name__)


class Superseded(Exception):
    """A later incarnation of this shard has taken over its log."""


@dataclass(frozen=True)
class Segment:
    path: Path
    first_record: int
    state: dict[str, Any]


class Log:
    """Opening a log takes it over: from then on its previous writer can acknowledge nothing."""

    def __init__(self, folder: Path, incarnation: int) -> None:
        self.records = 0
        self._folder = folder
        self._incarnation = incarnation
        self._claim = folder / f"{incarnation}.owner"
        self._started = 0
        self._file: BufferedWriter | None = None
        self._unsynced_since: float | None = None
        self._compressor = zstandard.ZstdCompressor(level=1)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._claim.touch()
            for claim in folder.glob("*.owner"):
                if int(claim.stem) < incarnation:
                    claim.unlink(missing_ok=True)
                elif int(claim.stem) > incarnation:
                    self._claim.unlink(missing_ok=True)
        self._check_claim()

    def read(self) -> Iterator[Segment | bytes]:
        """Each segment, followed by its records. A record that is torn or damaged ends its segment."""
        segments = list(self._segments())
        for position, segment in enumerate(segments):
            # A replaced writer may have appended more, but it acknowledged nothing that its successor did not read.
            stop = min((later.first_record for later in segments[position + 1 :]), default=None)
            if stop is not None and segment.first_record >= stop:
                segment.path.unlink(missing_ok=True)
                continue
            yield segment
            self.records = segment.first_record
            records = _records(segment.path)
            next(records)
            for record in records:
                yield record
                self.records += 1
                if self.records == stop:
                    break
            if stop is not None and self.records < stop:
                logger.warning("%s is damaged: its last %d records are lost", segment.path, stop - self.records)

    def start_segment(self, state: dict[str, Any]) -> Path:
        self.close()
        self._check_claim()
        path = self._folder / f"{self._incarnation}-{self._started:06d}.log"
        self._started += 1
        with writing(path):
            self._file = path.open("xb")
            self._write(msgpack.packb({"format": FORMAT, "first_record": self.records, "state": state}))
            self.sync()  # the segments that this header stands in for may be deleted next
            sync_folder(self._folder)
        return path

    def append(self, record: bytes) -> None:
        """When this returns, the record outlives the process, and any successor will read it."""
        with writing(self._folder):
            self._write(record)
        self.records += 1
        self._check_claim()  # after the write: a successor claims first and reads second
        self.sync(after_seconds=SYNC_SECONDS)

    def sync(self, after_seconds: float = 0.0) -> None:
        """Force records to disk, if the oldest that is not yet there has waited this long."""
        if self._file and self._unsynced_since is not None and time.monotonic() - self._unsynced_since >= after_seconds:
            with writing(self._folder):
                os.fsync(self._file.fileno())
            self._unsynced_since = None

    def close(self) -> None:
        if self._file:
            self.sync()
            with writing(self._folder):
                self._file.close()
            self._file = None

    def _write(self, record: bytes) -> None:
        assert self._file, "no segment is open"
        data = self._compressor.compress(record)
        self._file.write(_FRAME.pack(len(data), zlib.crc32(data)) + data)
        self._file.flush()
        if self._unsynced_since is None:
            self._unsynced_since = time.monotonic()

    def _check_claim(self) -> None:
        if not self._claim.exists():
            raise Superseded(f"{self._folder} was taken over by a newer shard, or deleted")

    def _segments(self) -> Iterator[Segment]:
        for path in sorted(self._folder.glob("[0-9]*.log"), key=lambda path: tuple(map(int, path.stem.split("-")))):
            if (record := next(_records(path), None)) is None:
                logger.warning("%s has no readable header and is passed over", path)
                continue
            header = msgpack.unpackb(record)
            if header["format"] != FORMAT:
                raise RunFailed(f"{path} has format {header['format']}, which needs a newer Volery.")
            yield Segment(path, header["first_record"], header["state"])


def _records(path: Path) -> Iterator[bytes]:
    decompressor = zstandard.ZstdDecompressor()
    size = path.stat().st_size
    with path.open("rb") as file:
        while len(frame := file.read(_FRAME.size)) == _FRAME.size:
            length, checksum = _FRAME.unpack(frame)
            if not 0 < length <= size or zlib.crc32(data := file.read(length)) != checksum:
                logger.warning("%s is cut off at a torn or damaged record", path)
                return
            yield decompressor.decompress(data)
