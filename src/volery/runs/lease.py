"""The lease that lets only one supervisor at a time write to a run folder.

Each supervisor takes the next *epoch* by creating `leases/<epoch>`, which only one can do, and keeps touching it. It
then claims the folder, so that its predecessor and that one's workers can write nothing more.
"""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import psutil

from volery.common.errors import RunFailed, UserError
from volery.common.settings import JsonModel
from volery.common.storage import ClaimLost, Storage, StorageUnavailable
from volery.runs.folder import RunFolder

EXPIRY_SECONDS = 20.0

logger = logging.getLogger(__name__)


class InUse(UserError):
    """A live process holds the lease."""


class LeaseHolder(JsonModel):
    """The supervisor process that holds a lease."""

    host: str
    pid: int
    started: float
    folder_inode: int | str
    """In a bucket, the folder's address. A copy has another, so the original's supervisor does not hold the copy."""

    @classmethod
    def this_process(cls, folder: RunFolder) -> Self:
        started = psutil.Process().create_time() - psutil.boot_time()  # unaffected by changes to the clock
        return cls(host=socket.gethostname(), pid=os.getpid(), started=started, folder_inode=folder.storage.identity())

    def runs_here(self, folder: RunFolder) -> bool:
        try:
            process = psutil.Process(self.pid)
            same = abs(process.create_time() - psutil.boot_time() - self.started) < 2
            return same and process.status() != psutil.STATUS_ZOMBIE and self.folder_inode == folder.storage.identity()
        except psutil.Error:
            return False


def _newest_epoch(folder: RunFolder) -> int:
    return max((int(path.name) for path in folder.leases.iterdir() if path.name.isdecimal()), default=0)


def _read_holder(path: Storage) -> LeaseHolder | None:
    """Returns None once the lease is released, which empties its file."""
    try:
        return LeaseHolder.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def live_holder(folder: RunFolder) -> LeaseHolder | None:
    """The supervisor that holds the folder's lease, or None if the run is not live."""
    path = folder.leases / str(_newest_epoch(folder))
    if (holder := _read_holder(path)) is None:
        return None
    if holder.host == socket.gethostname():
        return holder if holder.runs_here(folder) else None
    try:
        return holder if time.time() - path.stat().st_mtime < EXPIRY_SECONDS else None
    except FileNotFoundError:  # a successor has just deleted it
        return live_holder(folder)


def refuse_if_held(folder: RunFolder) -> None:
    """Reports a live run on this host early, before its use of memory or a port causes a misleading error."""
    if (holder := live_holder(folder)) and holder.host == socket.gethostname():
        raise _in_use_error(folder, holder)


def _in_use_error(folder: RunFolder, holder: LeaseHolder) -> InUse:
    return InUse(
        f"{folder} is in use by a running supervisor (pid {holder.pid} on {holder.host}).\n"
        f"To end that run: volery stop {folder}"
    )


@dataclass(frozen=True)
class Lease:
    """A lease that this process has taken."""

    folder: RunFolder
    """The folder, claimed for this epoch."""
    epoch: int

    @property
    def held(self) -> bool:
        """True also if its bucket cannot say."""
        try:
            with contextlib.suppress(StorageUnavailable, UserError):
                self.folder.storage.check_claim()
        except ClaimLost:
            return False
        return True


@contextlib.contextmanager
def hold(folder: RunFolder, after_epoch: int = 0) -> Iterator[Lease]:
    """Take the lease, with an epoch above `after_epoch`, or raise InUse if a live supervisor has it."""
    previous = _newest_epoch(folder)
    if holder := _wait_for_expiry(folder, folder.leases / str(previous)):
        raise _in_use_error(folder, holder)
    may_wake = (holder := _read_holder(folder.leases / str(previous))) and holder.host != socket.gethostname()
    epoch = max(previous, after_epoch) + 1
    if not folder.leases.exists():  # the holder names the folder's inode
        (folder.leases / str(previous)).create(b"")
    if not (folder.leases / str(epoch)).create(LeaseHolder.this_process(folder).model_dump_json().encode()):
        raise InUse(f"another supervisor has just taken {folder}.")
    folder = folder.claim(epoch)
    file, released = folder.leases / str(epoch), threading.Event()
    threading.Thread(target=_renew, args=(file, released), daemon=True).start()
    try:
        (folder.leases / str(previous)).delete()
        if may_wake:
            _detach_logs(folder)
        yield Lease(folder, epoch)
    finally:
        released.set()
        if not _release(file):  # or this process, if it lives on, would hold the lease for ever
            threading.Thread(target=_release_later, args=(file,), daemon=True).start()


def _release(file: Storage) -> bool:
    """Returns False if it is worth trying again."""
    with contextlib.suppress(RunFailed, UserError):
        try:
            file.write(b"", durable=False)
        except StorageUnavailable:
            return False
    return True


def _release_later(file: Storage) -> None:
    while not _release(file):
        time.sleep(file.poll_seconds)


def _detach_logs(folder: RunFolder) -> None:
    """Replaces each log by a copy, so that what a frozen process was about to append goes nowhere."""
    logs = [file for file in folder.logs.iterdir() if file.name.endswith(".log")]
    events = [file for file in folder.tensorboard.iterdir() if file.name.startswith("events.")]
    with ThreadPoolExecutor(8) as pool:  # in a bucket, each takes several round trips
        list(pool.map(_replace_by_copy, [folder.metrics, folder.starts, *logs, *events]))


def _replace_by_copy(file: Storage) -> None:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError), file.open("rb") as content:
        file.write(content)


def _wait_for_expiry(folder: RunFolder, path: Storage) -> LeaseHolder | None:
    """Returns the live holder, if any. Another host's clock may differ, so its lease is watched for a renewal."""
    holder = _read_holder(path)
    if holder is None or holder.host == socket.gethostname():
        return live_holder(folder)
    logger.warning(
        "%s was last run on %s: waiting up to %.0f s for its lease to end", folder, holder.host, EXPIRY_SECONDS
    )
    touched, deadline = path.stat().st_mtime_ns, time.monotonic() + EXPIRY_SECONDS
    while time.monotonic() < deadline and _read_holder(path):  # opening it also refreshes what NFS has cached
        if path.stat().st_mtime_ns != touched:
            return _read_holder(path)
        time.sleep(0.2)
    return None


def _renew(file: Storage, released: threading.Event) -> None:
    """Runs in a thread, as an inline run's main thread can be inside a slow environment for a long time."""
    while not released.wait(EXPIRY_SECONDS / 10):
        with contextlib.suppress(RunFailed, UserError):
            file.touch()
