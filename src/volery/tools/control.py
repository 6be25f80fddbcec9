"""Giving a live run a command, and waiting until it has been taken."""

import time
from collections.abc import Callable

from volery.actors.config import MAX_ACTORS
from volery.common.errors import RunFailed, UserError
from volery.runs import commands
from volery.runs.folder import RunFolder
from volery.runs.lease import live_holder
from volery.runs.status import CLOSING, Status, read_status

_PATIENCE_SECONDS = 120.0


def stop(folder: RunFolder) -> Status:
    """Returns when the run has ended. Stopping a run that has ended already does nothing."""
    if live_holder(folder):
        commands.send(folder, commands.STOP)
        _wait(folder, lambda: False)
    return read_status(folder)


def scale(folder: RunFolder, count: int) -> None:
    if not 1 <= count <= MAX_ACTORS:
        raise UserError(f"a run needs from 1 to {MAX_ACTORS:,} actors, not {count:,}.")
    if live_holder(folder):
        commands.send(folder, commands.SCALE, count)
        if _wait(folder, lambda: not commands.is_pending(folder, commands.SCALE)):
            return
    raise UserError(
        f"{folder} is not running.\nTo continue it with {count} actors: volery resume {folder} --actors.count {count}"
    )


def _wait(folder: RunFolder, condition: Callable[[], bool]) -> bool:
    """False if the run ended first."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while holder := live_holder(folder):
        if condition():
            return True
        if time.monotonic() > deadline and all(role.waiting_on != CLOSING for role in read_status(folder).roles):
            raise RunFailed(f"the supervisor (pid {holder.pid} on {holder.host}) has not answered for two minutes.")
        time.sleep(0.05)
    return False
