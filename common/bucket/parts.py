"""Files that can be appended to, in a store whose objects cannot.

Such a file is the object NAME, followed by *parts*: objects named NAME.part-OFFSET, each with the bytes from that
offset on. A run of small parts is merged by writing all of their bytes to the first, and then deleting the others. So
parts may overlap, but any version of any of them holds the right bytes for its offset.
"""

import errno
import io
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from volery.common.bucket.client import BucketClient, ObjectInfo

PART_NAME = re.compile(r"(.+)\.part-([0-9]{15})", re.DOTALL)
_MERGED_AT_ONCE = 32
_FINAL_BYTES = 1 << 20
"""A part of this size is not merged again."""
_READ_AHEAD = 8


def part_key(key: str, offset: int) -> str:
    return f"{key}.part-{offset:015d}" if offset else key


@dataclass(frozen=True)
class StoredFile:
    """The objects of one file, as a listing found them."""

    objects: dict[int, ObjectInfo]
    """By offset, in order."""

    @classmethod
    def among(cls, objects: Iterable[ObjectInfo], key: str) -> "StoredFile | None":
        found = {}
        for each in objects:
            if each.key == key:
                found[0] = each
            elif (name := PART_NAME.fullmatch(each.key)) and name[1] == key:
                found[int(name[2])] = each
        return cls(dict(sorted(found.items()))) if 0 in found else None

    @property
    def needed(self) -> list[int]:
        """The offsets of the objects that add bytes. A missing part ends the file."""
        offsets, end = [0], self.objects[0].size
        for offset, each in self.objects.items():
            if offset <= end < offset + each.size:
                offsets.append(offset)
                end = offset + each.size
        return offsets

    @property
    def size(self) -> int:
        return (last := self.needed[-1]) + self.objects[last].size

    @property
    def has_gap(self) -> bool:
        return max(self.objects) > self.size


def find_file(client: BucketClient, key: str) -> StoredFile | None:
    found = StoredFile.among(client.list(key).objects, key)
    if found and found.has_gap:  # a long listing is not a snapshot, and may have met a merge
        found = StoredFile.among(client.list(key).objects, key)
    return found


class PartReader(io.RawIOBase):
    """Reads a file an object at a time. A file of one object is thus read in one version, even if it is replaced."""

    def __init__(self, client: BucketClient, key: str) -> None:
        self._client, self._key = client, key
        self._position = 0
        self._loaded: dict[int, bytes] = {}
        self._file = self._find()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._read(None), b""))

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _read(self, size: int | None) -> bytes:
        attempts = self._client.attempts(self._key)
        while True:
            for offset, data in self._loaded.items():
                if 0 <= (start := self._position - offset) < len(data):
                    piece = data[start : start + size if size else None]
                    self._position += len(piece)
                    return piece
            needed = self._file.needed
            first = max(index for index, offset in enumerate(needed) if offset <= self._position)
            if needed[first] in self._loaded or (first and self._position >= self._file.size):
                return b""
            next(attempts)
            self._load(needed[first : first + _READ_AHEAD] if first else [0])  # many readers want only the header

    def _load(self, offsets: list[int]) -> None:
        first, *others = (part_key(self._key, offset) for offset in offsets)
        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            ahead = pool.map(self._client.get, others)
            found = [self._client.get(first), *ahead]
        self._loaded = {offset: data for offset, data in zip(offsets, found, strict=True) if data is not None}
        if found[0] is None:  # it was merged into an earlier part
            self._file, self._loaded = self._find(), {}

    def _find(self) -> StoredFile:
        if (file := find_file(self._client, self._key)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", f"s3://{self._client.bucket}/{self._key}")
        return file


@dataclass(frozen=True)
class _Part:
    offset: int
    data: bytes
    etag: str
    merges: int = 0


class PartWriter:
    """Appends parts to a file, and merges its own small ones. Every write is conditional, so none is overwritten."""

    def __init__(self, client: BucketClient, key: str, check_claim: Callable[[], None], is_new: bool) -> None:
        self._client, self._key, self._check_claim = client, key, check_claim
        self._end = 0
        self._empty_etag: str | None = None  # while the file is empty
        self._small: list[_Part] = []  # this writer's latest parts, with no other's between them
        if not is_new:
            self._find_end()

    def append(self, data: bytes) -> None:
        attempts = self._client.attempts(self._key)
        while not (etag := self._client.put(part_key(self._key, self._end), data, self._empty_etag)):
            next(attempts)
            self._find_end()  # another process has appended
        self._small.append(_Part(self._end, data, etag))
        self._end, self._empty_etag = self._end + len(data), None

    def merge(self) -> None:
        """Merges whenever there are 32 parts of one generation, so each byte is uploaded at most a few times."""
        while self._small:
            if len(self._small[-1].data) >= _FINAL_BYTES:
                self._small = []
            elif len(run := self._small[-_MERGED_AT_ONCE:]) == _MERGED_AT_ONCE and run[0].merges == run[-1].merges:
                self._merge(len(run))
            else:
                return

    def _merge(self, count: int) -> None:
        first, *others = self._small[-count:]
        data = b"".join(part.data for part in (first, *others))
        if etag := self._client.put(part_key(self._key, first.offset), data, first.etag):
            self._check_claim()  # or a successor might list the first part as it was, and then miss the others
            self._client.delete(part_key(self._key, part.offset) for part in others)
            self._small[-count:] = [_Part(first.offset, data, etag, first.merges + 1)]
        else:
            self._small = []

    def _find_end(self) -> None:
        """Creates the file if it is absent. Parts after a gap can never be read, and would be in the way."""
        attempts = self._client.attempts(self._key)
        while (file := find_file(self._client, self._key)) is None:
            next(attempts)
            self._check_claim()
            self._client.put(self._key, b"", None)
        self._check_claim()
        if file.has_gap:
            self._client.delete(each.key for offset, each in file.objects.items() if offset > file.size)
        self._end, self._empty_etag = file.size, None if file.size else file.objects[0].etag
        self._small = []
