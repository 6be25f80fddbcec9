"""Storage in a folder, on a local disk or a network file system.

A claim is a file, which a successor deletes. Checking it and then writing would not do, as a process can be frozen
between the two. So a change is first staged beside its target, then the claim is checked, and a rename applies the
change. A successor deletes what is staged after it has deleted the claim, so either the check or the rename fails.
"""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, ClassVar, Literal, Self, TypeVar

from volery.common.errors import UserError
from volery.common.storage import ClaimLost, WriteFailed, claim_name, claims_to_delete

T = TypeVar("T")

_STAGED_SUFFIX = ".staged"
_MAX_FOLDER_DEPTH = 4


@dataclass(frozen=True)
class _Claim:
    folder: Path
    file: Path


@dataclass(frozen=True)
class LocalStorage:
    """A file or folder on a file system. It implements `volery.common.storage.Storage`, which describes the methods."""

    path: Path
    _claims: tuple[_Claim, ...] = ()

    is_remote: ClassVar[bool] = False
    poll_seconds: ClassVar[float] = 0.05

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def outage(self) -> None:
        return None

    def with_timeout(self, seconds: float) -> Self:
        return self

    def stop_waiting(self) -> None:
        pass

    def identity(self) -> int:
        return self.path.stat().st_ino

    def open(self, mode: Literal["rb"], /) -> IO[bytes]:
        return self.path.open(mode)

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()

    def exists(self) -> bool:
        return self.path.exists()

    def is_file(self) -> bool:
        return os.path.isfile(self.path)  # noqa: PTH113 (Path.is_file raises PermissionError)

    def stat(self) -> os.stat_result:
        return self.path.stat()

    def iterdir(self) -> list[Self]:
        try:
            return [self / name for name in sorted(path.name for path in self.path.iterdir())]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def subfolders(self) -> list[Self]:
        _, names, _ = next(os.walk(self.path), ("", [], []))
        return [self / name for name in sorted(names) if not os.path.islink(self.path / name)]  # noqa: PTH114

    def write(self, data: bytes | IO[bytes], *, durable: bool = True, private: bool = False) -> None:
        with self._staging() as staged:
            _make_folder(self.path.parent)
            _write_like(staged, self.path, data, durable=durable, private=private)
            self.check_claim()
            staged.replace(self.path)
            if durable:
                _fsync(self.path.parent)

    def rewriter(self) -> Self:
        return self

    def rewrite(self, data: bytes, *, durable: bool = False) -> None:
        self.write(data, durable=durable)

    def create(self, data: bytes) -> bool:
        with self._writing():
            _make_folder(self.path.parent)
            try:
                with self.path.open("xb") as file:
                    file.write(data)
            except FileExistsError:
                return False
            _fsync(self.path.parent)
        return True

    def take(self) -> bytes | None:
        if not self.exists():
            return None
        with self._move_aside() as moved:
            return moved.read_bytes()

    def touch(self) -> None:
        with self._writing():
            os.utime(self.path)

    def delete(self) -> None:
        if self.exists():
            with self._move_aside():
                _fsync(self.path.parent)

    def appender(self, *, is_new: bool = False) -> "_Appender":
        with self._writing():
            _make_folder(self.path.parent)
            # In a folder from someone else, a link could lead to any of the user's files.
            file = os.fdopen(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o666), "ab", 0)
            _fsync(self.path.parent)
        return _Appender(self, file)

    @contextlib.contextmanager
    def output(self) -> Iterator[int]:
        with contextlib.closing(self.appender()) as appender:
            yield appender.fileno()

    def poller(self, function: Callable[[], T]) -> Callable[[], T]:
        return function

    def sync(self) -> None:
        with self._writing():
            _fsync(self.path)

    def claim(self, claims: str, number: int) -> Self:
        claim_file = self / claims / claim_name(number)
        claim_file.create(b"")
        for folder in self.path.parents:  # whoever made these folders may not have synced them
            with contextlib.suppress(OSError):
                _fsync(folder)
        claimed = replace(self, _claims=(*self._claims, _Claim(self.path, claim_file.path)))
        with self._writing():
            for name in claims_to_delete((each.name for each in (self / claims).iterdir()), claim_file.name):
                claim_file.path.with_name(name).unlink(missing_ok=True)
        with claimed._writing():
            staged = [
                path
                for depth in range(_MAX_FOLDER_DEPTH)
                for path in self.path.glob("*/" * depth + f".*{_STAGED_SUFFIX}")
            ]
        with claimed._writing():  # checked after the search, so that none of them is a successor's
            for path in staged:
                _remove(path)
        return claimed

    def check_claim(self) -> None:
        for claim in self._claims:
            with writing(claim.file):
                try:
                    os.utime(claim.file)  # NFS answers a lookup from its cache, but sends this to the server
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                        raise
                    raise ClaimLost(f"{claim.folder} was taken over by another process, moved or deleted.") from None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self.check_claim()
        try:
            with writing(self.path):
                yield
        except WriteFailed:
            self.check_claim()  # if a successor deleted the staged file, report the lost claim instead
            raise

    @contextlib.contextmanager
    def _staging(self) -> Iterator[Path]:
        staged = self.path.with_name(
            f".{self.name}.{secrets.token_hex(4)}{_STAGED_SUFFIX if self._claims else '.partial'}"
        )
        with self._writing():
            try:
                yield staged
            finally:
                _remove(staged)

    @contextlib.contextmanager
    def _move_aside(self) -> Iterator[Path]:
        with self._staging() as staged:
            staged.mkdir()
            self.check_claim()
            yield self.path.rename(staged / self.name)


class _Appender:
    def __init__(self, storage: LocalStorage, file: IO[bytes]) -> None:
        self._storage = storage
        self._file = file

    def append(self, data: bytes, *, durable: bool = False) -> None:
        with self._storage._writing():
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
            if durable:
                os.fsync(self._file.fileno())
        self._storage.check_claim()  # a successor claims first and reads second, so it will find these bytes

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # nothing is buffered here
            self._file.close()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
        if path.exists():  # a rename into it has just come through, or NFS keeps a file that is open
            shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteFailed(f"cannot write {path}: {error.strerror or error}.") from error


def _write_like(path: Path, old: Path, data: bytes | IO[bytes], *, durable: bool, private: bool) -> None:
    """Writes a new file, which gets the mode and the owner of `old` before any data is in it."""
    before = old.stat() if old.exists() else None
    mode = 0o600 if before or private else 0o666
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        if before:
            for user, group in (-1, before.st_gid), (before.st_uid, -1):
                with contextlib.suppress(OSError):  # only root, or a member of that group, may do this
                    os.fchown(file.fileno(), user, group)
            with contextlib.suppress(OSError):  # some file systems have no modes
                os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
        if isinstance(data, bytes):
            file.write(data)
        else:
            shutil.copyfileobj(data, file)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        with contextlib.suppress(PermissionError):  # a parent that may be written, but not read
            _fsync(path.parent)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def printable(text: str | os.PathLike[str]) -> str:
    """Bytes of a name that are not UTF-8 are shown as escapes, such as caf\\xe9."""
    try:
        return os.fspath(text).encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:
        return os.fspath(text).encode(errors="backslashreplace").decode()


def refuse_special_files(*folders: Path) -> None:
    """Raises UserError for a pipe or a device in the folders, as reading one might never end."""
    for folder in filter(Path.is_dir, folders):
        with os.scandir(folder) as entries:
            for entry in entries:
                if not (entry.is_file() or entry.is_dir()) and Path(entry).exists():
                    raise UserError(f"{printable(entry.path)} is not a regular file. Remove it.")
