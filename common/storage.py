"""The one interface through which a run's files are read and written, on a disk or in a bucket."""

import secrets
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import IO, ClassVar, Literal, Protocol, Self, TypeVar

from volery.common.errors import RunFailed

T = TypeVar("T")

_OWNER_SUFFIX = ".owner"


class WriteFailed(RunFailed):
    """A write failed because the disk is full or not writable. A restart would not help."""


class StorageUnavailable(RunFailed):
    """A bucket has not answered for too long. It is no OSError, so that nobody takes a file for missing or damaged."""


class ClaimLost(RunFailed):
    """Another writer has taken over the folder, so this write changed nothing."""


class Readable(Protocol):
    """A file in storage, or a `Path`."""

    def open(self, mode: Literal["rb"], /) -> IO[bytes]: ...

    def read_bytes(self) -> bytes: ...


class FileStat(Protocol):
    """The part of `os.stat_result` that every storage provides."""

    @property
    def st_size(self) -> int: ...

    @property
    def st_mtime(self) -> float: ...

    @property
    def st_mtime_ns(self) -> int: ...


class Appender(Protocol):
    """A file that is open for appending."""

    def append(self, data: bytes, *, durable: bool = False) -> None:
        """With `durable`, it returns once all that was appended would survive the loss of the machine."""

    def close(self) -> None: ...


class Rewriter(Protocol):
    """A small file that is replaced several times a second, such as a run's status."""

    def rewrite(self, data: bytes, *, durable: bool = False) -> None:
        """Without `durable` it waits for no network, and others may see the change a few seconds late."""


class Storage(Readable, Protocol):
    """A file or folder of a run. Reading is as for a `Path`, and raises OSError. Writing raises WriteFailed.

    Folders are made as they are needed. What `/` and `iterdir` return is under the same claims.
    """

    is_remote: ClassVar[bool]
    """Whether each call takes round trips, so that training should not wait for it."""
    poll_seconds: ClassVar[float]
    """How often to look, when waiting for a file to change."""

    @property
    def name(self) -> str: ...

    @property
    def outage(self) -> str | None:
        """Why this process's requests are being retried, if they are."""

    def with_timeout(self, seconds: float) -> Self:
        """Returns this with requests that are retried for so long, before they raise StorageUnavailable."""

    def stop_waiting(self) -> None:
        """For a run that must end now. This process retries no request, until it claims a run again."""

    def identity(self) -> int | str:
        """Differs between an existing folder and its copy."""

    def __truediv__(self, name: str) -> Self: ...

    def exists(self) -> bool: ...

    def is_file(self) -> bool: ...

    def stat(self) -> FileStat: ...

    def iterdir(self) -> list[Self]:
        """Returns the entries, sorted by name. Empty if this is not a folder."""

    def subfolders(self) -> list[Self]:
        """Those of the entries that are folders, and not links. Empty if this cannot be read."""

    def write(self, data: bytes | IO[bytes], *, durable: bool = True, private: bool = False) -> None:
        """Writes atomically. An existing file keeps its permissions, and a new `private` one is for its owner only.

        A file that is appended to may be replaced only by a copy of itself.
        """

    def rewriter(self) -> Rewriter: ...

    def create(self, data: bytes) -> bool:
        """Writes the file only if it does not exist. Of several writers that try at once, one gets True."""

    def take(self) -> bytes | None:
        """Reads and deletes the file in one step, so that a concurrent write is not lost. None if it is absent."""

    def touch(self) -> None:
        """Sets the modification time of an existing file to now."""

    def delete(self) -> None:
        """Deletes the file, or the folder and its contents, if it exists."""

    def appender(self, *, is_new: bool = False) -> Appender:
        """`is_new` is for a file that does not exist yet, and that only Volery will read. It saves requests."""

    def output(self) -> AbstractContextManager[int]:
        """A descriptor for a process's output, which is appended to this file until the block ends."""

    def poller(self, function: Callable[[], T]) -> Callable[[], T | None]:
        """For a loop that must not wait for a network: calls `function`, or returns None while it has no result."""

    def sync(self) -> None:
        """Makes durable what an earlier writer left in this file."""

    def claim(self, claims: str, number: int) -> Self:
        """Returns this folder for exclusive writing. It takes over from any lower `number`, and yields to a higher.

        `claims` is the subfolder that records them. Once a claim is lost, every write under it raises ClaimLost.
        """

    def check_claim(self) -> None:
        """Raises ClaimLost if another writer has taken over. The answer never comes from a cache."""


def line_appender(file: Storage) -> Appender:
    """Opens a file for appending on a new line, even if a crash or a full disk cut its last line short."""
    appender = file.appender()
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - 1))
        if stream.read(1) not in (b"", b"\n"):
            appender.append(b"\n")
    return appender


def claim_name(number: int) -> str:
    """It has a random part, as a folder may be deleted and a new run begun in its place."""
    return f"{number}.{secrets.token_hex(4)}{_OWNER_SUFFIX}"


def claims_to_delete(names: Iterable[str], own: str) -> list[str]:
    """Among a folder's names: the claims that `own` takes over from or, if one of them is higher, `own` itself."""
    numbers = {name: name.partition(".")[0] for name in names if name.endswith(_OWNER_SUFFIX) and name != own}
    others = {name: int(number) for name, number in numbers.items() if number.isdecimal()}
    return [own] if max(others.values(), default=0) > int(own.partition(".")[0]) else list(others)
