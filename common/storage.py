"""The one interface through which a run's files are read and written, in terms that a bucket can serve too."""

from typing import IO, Literal, Protocol, Self

from volery.common.errors import RunFailed


class WriteFailed(RunFailed):
    """A write failed because the disk is full or not writable. A restart would not help."""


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

    def fileno(self) -> int:
        """A file descriptor to redirect a process's output to. Writes to it do not check the claim."""

    def close(self) -> None: ...


class Storage(Readable, Protocol):
    """A file or folder of a run. Reading is as for a `Path`, and raises OSError. Writing raises WriteFailed.

    Folders are made as they are needed. What `/` and `iterdir` return is under the same claims.
    """

    @property
    def name(self) -> str: ...

    def __truediv__(self, name: str) -> Self: ...

    def exists(self) -> bool: ...

    def stat(self) -> FileStat: ...

    def iterdir(self) -> list[Self]:
        """Returns the entries, sorted by name. Empty if this is not a folder."""

    def write(self, data: bytes | IO[bytes], *, durable: bool = True, private: bool = False) -> None:
        """Writes atomically. An existing file keeps its permissions, and a new `private` one is for its owner only."""

    def create(self, data: bytes) -> bool:
        """Writes the file only if it does not exist. Of several writers that try at once, one gets True."""

    def take(self) -> bytes | None:
        """Reads and deletes the file in one step, so that a concurrent write is not lost. None if it is absent."""

    def touch(self) -> None:
        """Sets the modification time of an existing file to now."""

    def delete(self) -> None:
        """Deletes the file, or the folder and its contents, if it exists."""

    def appender(self) -> Appender: ...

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
