"""The one interface through which a run's files are read and written, in terms that a bucket can serve too."""

from typing import IO, Literal, Protocol, Self

from volery.common.errors import RunFailed


class WriteFailed(RunFailed):
    """The disk is full or may not be written, and no restart would get past that."""


class ClaimLost(RunFailed):
    """Another writer has taken over, so this one has changed nothing."""


class Readable(Protocol):
    """A file in storage, or a `Path`."""

    def open(self, mode: Literal["rb"], /) -> IO[bytes]: ...

    def read_bytes(self) -> bytes: ...


class Stat(Protocol):
    @property
    def st_size(self) -> int: ...

    @property
    def st_mtime(self) -> float: ...

    @property
    def st_mtime_ns(self) -> int: ...


class Appender(Protocol):
    def append(self, data: bytes, *, durable: bool = False) -> None:
        """With `durable`, it returns once all that was appended would survive the loss of the machine."""

    def fileno(self) -> int:
        """To which a process's own output can be sent. Such writes are not under the claim."""

    def close(self) -> None: ...


class Storage(Readable, Protocol):
    """A file or folder of a run. Reading is as for a `Path`, and raises OSError. Writing raises WriteFailed.

    Folders are made as they are needed. What `/` and `iterdir` give is under the same claims.
    """

    @property
    def name(self) -> str: ...

    def __truediv__(self, name: str) -> Self: ...

    def exists(self) -> bool: ...

    def stat(self) -> Stat: ...

    def iterdir(self) -> list[Self]:
        """In the order of their names. Empty if this is no folder."""

    def write(self, data: bytes | IO[bytes], *, durable: bool = True, private: bool = False) -> None:
        """Whole or not at all. A file keeps who may read it, and a new `private` one is for its owner alone."""

    def create(self, data: bytes) -> bool:
        """Write only if it is absent. Of several who try, one gets True."""

    def take(self) -> bytes | None:
        """Read and delete in one step, so that what is written meanwhile is not lost. None if it is absent."""

    def touch(self) -> None:
        """Set the time of an existing file to now."""

    def delete(self) -> None:
        """With all that is in it. It may be absent."""

    def appender(self) -> Appender: ...

    def sync(self) -> None:
        """Make durable what an earlier writer left in this file."""

    def claim(self, claims: str, number: int) -> Self:
        """This folder, for a writer who takes it over from every lower `number`, and loses it to any higher one.

        `claims` is the subfolder that records them. Once a claim is lost, every write under it raises ClaimLost.
        """

    def check_claim(self) -> None:
        """Raises ClaimLost. The answer never comes from a cache."""


def line_appender(file: Storage) -> Appender:
    """It begins on a new line, though a lost machine or a full disk may have cut the last one short."""
    appender = file.appender()
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - 1))
        if stream.read(1) not in (b"", b"\n"):
            appender.append(b"\n")
    return appender
