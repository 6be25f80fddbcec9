"""Stopping and scaling a live run. A command is a file in its folder, so it can be given from any host."""

import time
from collections.abc import Callable

from volery.actors.config import MAX_ACTORS
from volery.common.errors import RunFailed, UserError
from volery.runs import commands
from volery.runs.folder import RunFolder
from volery.runs.lease import live_holder
from volery.runs.status import CLOSING, Status, read_status

STOP, SCALE = "stop", "scale"


def send(folder: RunFolder, command: str, argument: int = 0) -> None:
    (folder.commands / command).write(str(argument).encode(), durable=False)


def clear(folder: RunFolder) -> None:
    """Drop those left for an earlier supervisor. It also makes their folder, which must not belong to a sender."""
    for command in STOP, SCALE:
        send(folder, command)
        take(folder, command)


def is_pending(folder: RunFolder, command: str) -> bool:
    return (folder.commands / command).exists()


def take(folder: RunFolder, command: str) -> int | None:
    """The command's argument, if it was given since the last call."""
    if (text := (folder.commands / command).take()) is None:
        return None
    return int(text) if text.strip().isdigit() else 0


_PATIENCE_SECONDS = 120.0


def stop_run(folder: RunFolder) -> Status:
    """Returns when the run has ended. Stopping a run that has ended already does nothing."""
    if live_holder(folder):
        commands.send(folder, commands.STOP)
        _wait(folder, lambda: False)
    return read_status(folder)


def scale_run(folder: RunFolder, count: int) -> None:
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
