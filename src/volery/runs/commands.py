"""Stopping and scaling a live run. A command is a file in its folder, so it can be given from any host."""

import time
from collections.abc import Callable

from volery.actors.config import MAX_ACTORS
from volery.common.errors import RunFailed, UserError
from volery.runs.folder import RunFolder
from volery.runs.lease import live_holder
from volery.runs.status import CLOSING, Status, read_status

STOP, SCALE = "stop", "scale"
_TIMEOUT_SECONDS = 120.0


def send(folder: RunFolder, command: str, argument: int = 0) -> None:
    (folder.commands / command).write(str(argument).encode(), durable=False)


def clear(folder: RunFolder) -> None:
    """Drops the commands left for an earlier supervisor. It also creates their folder, which a sender must not own."""
    for command in STOP, SCALE:
        send(folder, command)
        (folder.commands / command).take()


def is_pending(folder: RunFolder, command: str) -> bool:
    return (folder.commands / command).exists()


def receiver(folder: RunFolder) -> Callable[[], dict[str, int] | None]:
    """For the supervisor's loop: a function that takes the pending commands, and returns their arguments.

    It raises ClaimLost once another supervisor has taken over, and it never waits for a bucket.
    """

    def take_all() -> dict[str, int]:
        folder.storage.check_claim()
        pending = {file.name for file in folder.commands.iterdir()} & {STOP, SCALE}
        texts = {command: (folder.commands / command).take() for command in pending}
        return {command: int(x) if x.strip().isdigit() else 0 for command, x in texts.items() if x is not None}

    return folder.storage.poller(take_all)


def stop_run(folder: RunFolder) -> Status:
    """Returns when the run has ended. Stopping a run that has ended already does nothing."""
    if live_holder(folder):
        send(folder, STOP)
        _wait(folder, lambda: False)
    return read_status(folder)


def scale_run(folder: RunFolder, count: int) -> None:
    if not 1 <= count <= MAX_ACTORS:
        raise UserError(f"a run needs from 1 to {MAX_ACTORS:,} actors, not {count:,}.")
    if live_holder(folder):
        send(folder, SCALE, count)
        if _wait(folder, lambda: not is_pending(folder, SCALE)):
            return
    raise UserError(
        f"{folder} is not running.\nTo continue it with {count} actors: volery resume {folder} --actors.count {count}"
    )


def _wait(folder: RunFolder, condition: Callable[[], bool]) -> bool:
    """Waits for the condition. Returns False if the run ended first."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while holder := live_holder(folder):
        if condition():
            return True
        if time.monotonic() > deadline and all(role.waiting_on != CLOSING for role in read_status(folder).roles):
            raise RunFailed(f"the supervisor (pid {holder.pid} on {holder.host}) has not answered for two minutes.")
        time.sleep(folder.storage.poll_seconds)
    return False
