"""Who supervises a run folder.

Each supervisor takes the next *epoch* by creating `leases/<epoch>`, which only one can do, and keeps touching it.
"""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from volery.common.errors import RunFailed, UserError
from volery.common.settings import Record
from volery.runs.folder import RunFolder

EXPIRY_SECONDS = 20.0

logger = logging.getLogger(__name__)


class Holder(Record):
    host: str
    pid: int
    started: float
    folder_inode: int
    """A copy of the folder has another, so the original's supervisor does not hold the copy."""

    @classmethod
    def this_process(cls, folder: RunFolder) -> Self:
        started = psutil.Process().create_time() - psutil.boot_time()  # which setting the clock does not change
        return cls(host=socket.gethostname(), pid=os.getpid(), started=started, folder_inode=folder.path.stat().st_ino)

    def runs_here(self, folder: RunFolder) -> bool:
        try:
            process = psutil.Process(self.pid)
            same = abs(process.create_time() - psutil.boot_time() - self.started) < 2
            return same and process.status() != psutil.STATUS_ZOMBIE and self.folder_inode == folder.path.stat().st_ino
        except psutil.Error:
            return False


def _newest(folder: RunFolder) -> int:
    return max((int(path.name) for path in folder.leases.glob("*") if path.name.isdigit()), default=0)


def _holder(path: Path) -> Holder | None:
    """None once the lease is given up, which empties its file."""
    try:
        return Holder.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def live_holder(folder: RunFolder) -> Holder | None:
    path = folder.leases / str(_newest(folder))
    if (holder := _holder(path)) is None:
        return None
    if holder.host == socket.gethostname():
        return holder if holder.runs_here(folder) else None
    return holder if time.time() - path.stat().st_mtime < EXPIRY_SECONDS else None


def refuse_if_held(folder: RunFolder) -> None:
    """An early answer, before the memory and port that the live run uses are found to be taken."""
    if (holder := live_holder(folder)) and holder.host == socket.gethostname():
        raise _in_use(folder, holder)


def _in_use(folder: RunFolder, holder: Holder) -> UserError:
    return UserError(
        f"{folder} is in use by a running supervisor (pid {holder.pid} on {holder.host}).\n"
        f"To end that run: volery stop {folder}"
    )


@dataclass(frozen=True)
class Lease:
    folder: RunFolder
    epoch: int

    def check(self) -> None:
        if not self.held:
            raise RunFailed(f"{self.folder} was taken over by another supervisor, moved or deleted.")

    @property
    def held(self) -> bool:
        return _newest(self.folder) == self.epoch


@contextlib.contextmanager
def hold(folder: RunFolder, after_epoch: int = 0) -> Iterator[Lease]:
    """Take the lease, with an epoch above `after_epoch`, or raise UserError if a live supervisor has it."""
    folder.leases.mkdir(parents=True, exist_ok=True)
    previous = _newest(folder)
    holder = _outlast(folder, folder.leases / str(previous))
    epoch = max(previous, after_epoch) + 1
    if holder:
        raise _in_use(folder, holder)
    path = folder.leases / str(epoch)
    try:
        with path.open("x") as file:
            file.write(Holder.this_process(folder).model_dump_json())
    except FileExistsError:
        raise UserError(f"another supervisor has just taken {folder}.") from None
    (folder.leases / str(previous)).unlink(missing_ok=True)

    released = threading.Event()
    threading.Thread(target=_renew, args=(path, released), daemon=True).start()
    try:
        yield Lease(folder, epoch)
    finally:
        released.set()
        with contextlib.suppress(OSError):
            os.truncate(path, 0)


def _outlast(folder: RunFolder, path: Path) -> Holder | None:
    """The live holder, if any. Another host's clock may differ, so its lease is watched for renewal instead."""
    holder = _holder(path)
    if holder is None or holder.host == socket.gethostname():
        return live_holder(folder)
    logger.warning(
        "%s was last run on %s: waiting up to %.0f s for its lease to end", folder, holder.host, EXPIRY_SECONDS
    )
    touched, deadline = path.stat().st_mtime_ns, time.monotonic() + EXPIRY_SECONDS
    while time.monotonic() < deadline and _holder(path):  # opening it also refreshes what NFS has cached
        if path.stat().st_mtime_ns != touched:
            return _holder(path)
        time.sleep(0.2)
    return None


def _renew(path: Path, released: threading.Event) -> None:
    """In a thread, as an inline run's main thread can be inside a slow environment for long."""
    while not released.wait(EXPIRY_SECONDS / 10):
        with contextlib.suppress(OSError):
            os.utime(path)
