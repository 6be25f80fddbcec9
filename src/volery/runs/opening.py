"""Taking a run folder for a start or a resume."""

import contextlib
import re
from collections.abc import Iterable, Iterator

from volery.common.errors import UserError
from volery.common.roles import DEFAULT_START_SECONDS, INCARNATIONS_PER_EPOCH
from volery.common.storage import Storage, WriteFailed
from volery.runs import lease
from volery.runs.downloaded import join_parts
from volery.runs.folder import RunFolder, refuse_unusable_path, runs_root


def refuse_unavailable(folder: RunFolder | None) -> None:
    """The checks that write nothing. None stands for a new folder under `runs_root`."""
    refuse_unusable_path(folder.path if folder else runs_root())
    if folder:
        folder.refuse_if_manifest_is_lost()
        lease.refuse_if_held(folder)


@contextlib.contextmanager
def holding(folder: RunFolder, is_new: bool, timeout_seconds: float = DEFAULT_START_SECONDS) -> Iterator[lease.Lease]:
    """Holds the folder's lease. A new run must be the first in its folder. The timeout is for a bucket."""
    if not folder.holds_run:
        folder.refuse_to_overwrite()
    with lease.hold(folder.with_timeout(timeout_seconds), _last_epoch(folder)) as held:
        if folder.holds_run and is_new:  # another run got here first
            raise already_holds(folder)
        join_parts(held.folder)
        yield held


@contextlib.contextmanager
def as_bad_input(folder: RunFolder | None) -> Iterator[None]:
    try:
        yield
    except (OSError, WriteFailed) as error:
        cause = getattr(error.__cause__ if isinstance(error, WriteFailed) else error, "strerror", error)
        raise UserError(f"the run folder {folder or f'under {runs_root()}'} cannot be written: {cause}.") from error


def already_holds(folder: RunFolder) -> UserError:
    return UserError(
        f"{folder} already holds a run.\nContinue it with: volery resume {folder}\nOr choose another --run-dir."
    )


def _last_epoch(folder: RunFolder) -> int:
    """From the names of logs and checkpoints, in case a copy of the folder left out leases/."""

    def highest(files: Iterable[Storage]) -> int:
        return max((int(found[0]) for file in files if (found := re.match("[0-9]+", file.name))), default=0)

    logs = (file for generation in folder.replay.iterdir() for log in generation.iterdir() for file in log.iterdir())
    return max(highest(logs) // INCARNATIONS_PER_EPOCH, highest(folder.checkpoints.iterdir()))
