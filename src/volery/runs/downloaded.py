"""Making a run that was copied from a bucket to a disk into an ordinary run folder."""

import contextlib
from pathlib import Path

from volery.common.bucket.parts import PART_NAME
from volery.common.errors import UserError
from volery.common.storage import Storage
from volery.runs.folder import RunFolder


def join_parts(folder: RunFolder) -> None:
    """Appends each part to its file. It can be repeated after a kill. See `volery.common.bucket.parts`."""
    if not isinstance(folder.path, Path):
        return
    replay_logs = [log for generation in folder.replay.subfolders() for log in generation.subfolders()]
    for place in folder.storage, folder.logs, folder.tensorboard, *replay_logs:
        for part in place.iterdir():  # sorted by name, and so by offset
            name = PART_NAME.fullmatch(part.name)
            if name and (place / name[1]).is_file() and not Path(str(part)).is_symlink():
                _append(place / name[1], part, int(name[2]))


def _append(file: Storage, part: Storage, offset: int) -> None:
    if offset > (size := file.stat().st_size):
        raise UserError(f"the part of {file} from byte {size:,} is missing. Stop the run, and copy all of it again.")
    with contextlib.closing(file.appender()) as appender:
        appender.append(part.read_bytes()[size - offset :], durable=True)
    part.delete()
