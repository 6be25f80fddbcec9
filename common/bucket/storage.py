"""Storage in a bucket.

A claim is an object, which a successor deletes. Nothing is atomic across two objects, so a writer first looks up what
it will change, then checks its claim, and then writes on the condition that the object is still as it was. A writer
that is frozen after the check therefore cannot replace what its successor has written. A deletion has no condition, but
is only of names that were there before, and that a run does not use again.
"""

import contextlib
import errno
import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, ClassVar, Literal, Self, TypeVar

from volery.common.bucket.background import (
    DELAY_SECONDS,
    BackgroundPoller,
    BufferedAppender,
    DelayedRewriter,
    uploading_output,
)
from volery.common.bucket.client import BucketClient
from volery.common.bucket.parts import PART_NAME, PartReader, PartWriter, StoredFile, find_file
from volery.common.bucket.path import BucketPath
from volery.common.errors import UserError
from volery.common.storage import ClaimLost, claim_name, claims_to_delete

T = TypeVar("T")

_COMMAND_TIMEOUT_SECONDS = 10.0
_WRONG_ETAG = f'"{"0" * 32}"'
_MAX_JOINED_BYTES = 64 << 20


@dataclass(frozen=True)
class _Claim:
    folder: BucketPath
    key: str


@dataclass(frozen=True)
class _Stat:
    st_size: int
    st_mtime: float
    """By this machine's clock."""
    st_mtime_ns: int


@dataclass(frozen=True)
class BucketStorage:
    """A file or folder in a bucket. It implements `volery.common.storage.Storage`, which describes the methods."""

    path: BucketPath
    _claims: tuple[_Claim, ...] = ()
    _timeout_seconds: float = _COMMAND_TIMEOUT_SECONDS

    is_remote: ClassVar[bool] = True
    poll_seconds: ClassVar[float] = DELAY_SECONDS

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def outage(self) -> str | None:
        return self._client.outage

    def with_timeout(self, seconds: float) -> Self:
        return replace(self, _timeout_seconds=seconds)

    def stop_waiting(self) -> None:
        self._client.set_retrying(False)

    def identity(self) -> str:
        return str(self.path)

    def open(self, mode: Literal["rb"], /) -> IO[bytes]:
        return io.BufferedReader(PartReader(self._client, self.path.key))

    def read_bytes(self) -> bytes:
        return PartReader(self._client, self.path.key).readall()

    def exists(self) -> bool:
        listing, key = self._client.list(self.path.key), self.path.key
        return not key or key in listing.folders or StoredFile.among(listing.objects, key) is not None

    def is_file(self) -> bool:
        return self._find() is not None

    def stat(self) -> _Stat:
        listing = self._client.list(self.path.key)
        if (file := StoredFile.among(listing.objects, self.path.key)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        modified = max(each.modified for each in file.objects.values())
        return _Stat(file.size, modified + listing.clock_offset, round(modified * 1e9))

    def iterdir(self) -> list[Self]:
        listing = self._client.list(self._prefix)
        files = (each.key for each in listing.objects if not PART_NAME.fullmatch(each.key))
        return self._entries({*files, *listing.folders})

    def subfolders(self) -> list[Self]:
        return self._entries(set(self._client.list(self._prefix).folders))

    def write(self, data: bytes | IO[bytes], *, durable: bool = True, private: bool = False) -> None:
        attempts = self._client.attempts(self.path.key)
        while not self._replace(self._find(), data):  # another writer was quicker
            next(attempts)
            if not isinstance(data, bytes):
                data.seek(0)

    def rewriter(self) -> DelayedRewriter:
        return DelayedRewriter(self.write)

    def create(self, data: bytes) -> bool:
        self.check_claim()
        return self._client.put(self.path.key, data, None) is not None

    def take(self) -> bytes | None:
        """Few stores can delete on a condition. So a write between the last look and the deletion is lost."""
        if (data := self._client.get(self.path.key)) is not None:
            self.check_claim()
            self._client.delete([self.path.key])
        return data

    def touch(self) -> None:
        if file := self._find():
            self._replace(file, self._client.get(self.path.key) or b"")

    def delete(self) -> None:
        found = self._client.list(key := self.path.key, recursive=True).objects
        inside = [each.key for each in found if each.key.startswith(self._prefix)]
        parts = [each.key for each in found if (name := PART_NAME.fullmatch(each.key)) and name[1] == key]
        # A file's own object goes before its parts, so that it is never seen cut short.
        if keys := [*(each.key for each in found if each.key == key), *parts, *inside]:
            self.check_claim()
            self._client.delete(keys)

    def appender(self, *, is_new: bool = False) -> BufferedAppender:
        writer = PartWriter(self._client, self.path.key, self.check_claim, is_new)
        # Whoever takes over the run also takes over the logs in it before reading them, so one check is enough.
        check_claim = replace(self, _claims=self._claims[-1:]).check_claim
        return BufferedAppender(writer, check_claim, None if is_new else self._join_parts)

    def output(self) -> contextlib.AbstractContextManager[int]:
        return uploading_output(self.appender())

    def sync(self) -> None:
        self.check_claim()

    def poller(self, function: Callable[[], T]) -> Callable[[], T | None]:
        return BackgroundPoller(function)

    def claim(self, claims: str, number: int) -> Self:
        folder = self / claims
        file = folder / claim_name(number)
        if not self._claims:
            self._client.set_retrying(True)
            self._require_conditional_writes(folder / f".{file.name}.probe")
        file.create(b"")
        lost = [(folder / name).path.key for name in claims_to_delete([x.name for x in folder.iterdir()], file.name)]
        self.check_claim()
        self._client.delete(lost)
        (claimed := replace(self, _claims=(*self._claims, _Claim(self.path, file.path.key)))).check_claim()
        return claimed

    def check_claim(self) -> None:
        for claim in self._claims:
            if self._client.get(claim.key) is None:
                raise ClaimLost(f"{claim.folder} was taken over by another process, moved or deleted.")

    @property
    def _client(self) -> BucketClient:
        return BucketClient(self.path.bucket, self._timeout_seconds)

    @property
    def _prefix(self) -> str:
        return f"{self.path.key}/" if self.path.key else ""

    def _find(self) -> StoredFile | None:
        return find_file(self._client, self.path.key)

    def _require_conditional_writes(self, probe: Self) -> None:
        """Tries each condition on `probe`, which does not exist before or afterwards."""
        put = partial(self._client.put, probe.path.key, b"")
        put(None)
        listed = file.objects[0].etag if (file := probe._find()) else None
        results = [put(etag) is not None for etag in (None, _WRONG_ETAG, listed)]
        self._client.delete([probe.path.key])
        if results != [False, False, True]:
            raise UserError(
                f"the server of {self} does not obey conditional writes, so two supervisors could write to one run.\n"
                "Use a store, or a later release of it, that supports If-None-Match and If-Match."
            )

    def _entries(self, keys: set[str]) -> list[Self]:
        """A key may be any text, but no name may lead out of its folder."""
        return [self / name for name in sorted({key.removeprefix(self._prefix) for key in keys} - {"", ".", ".."})]

    def _replace(self, old: StoredFile | None, data: bytes | IO[bytes]) -> bool:
        self.check_claim()
        is_written = self._client.put(self.path.key, data, old.objects[0].etag if old else None) is not None
        if is_written and old and len(old.objects) > 1:
            self.check_claim()
            self._client.delete(each.key for offset, each in old.objects.items() if offset)
        return is_written

    def _join_parts(self) -> None:
        """So that other programs can read the file of a run that has ended."""
        if (file := self._find()) and len(file.objects) > 1 and file.size <= _MAX_JOINED_BYTES:
            self._replace(file, self.read_bytes())
