"""A run that was copied from a bucket to a disk, and whose files may still be in parts."""

import contextlib
import glob
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from volery.common.bucket.parts import PART_NAME
from volery.common.errors import UserError
from volery.common.locations import locate
from volery.common.storage import Storage
from volery.runs.folder import RunFolder


def join_parts(folder: RunFolder) -> None:
    """Appends each part to its file. It can be repeated after a kill. See `volery.common.bucket.parts`."""
    if not isinstance(folder.path, Path):
        return
    replay_logs = [log for generation in folder.replay.subfolders() for log in generation.subfolders()]
    for place in folder.storage, folder.logs, folder.tensorboard, *replay_logs:
        for name in {found[1] for file in place.iterdir() if (found := PART_NAME.fullmatch(file.name))}:
            if (file := place / name).is_file():
                with contextlib.closing(file.appender()) as appender:
                    for part, data in _parts(file):
                        appender.append(data, durable=True)
                        (place / part.name).delete()


@dataclass(frozen=True)
class WithParts:
    """A `Readable` of a file and its parts, for those that do not write to the run."""

    file: Storage

    def read_bytes(self) -> bytes:
        return b"".join([self.file.read_bytes(), *(data for _, data in _parts(self.file))])

    def open(self, mode: Literal["rb"], /) -> IO[bytes]:
        return io.BytesIO(self.read_bytes()) if _part_names(self.file) else self.file.open(mode)


def _part_names(file: Storage) -> list[str]:
    """In the order of their offsets. A bucket's storage joins them itself. A link might lead to any file."""
    if not isinstance(path := locate(str(file)), Path):
        return []
    found = path.parent.glob(f"{glob.escape(path.name)}.part-*")
    return sorted(part.name for part in found if PART_NAME.fullmatch(part.name) and not part.is_symlink())


def _parts(file: Storage) -> Iterator[tuple[Path, bytes]]:
    """Yields each with the bytes that it adds."""
    size = file.stat().st_size
    for name in _part_names(file):
        if (offset := int(name.rpartition("-")[2])) > size:
            raise UserError(
                f"the part of {file} from byte {size:,} is missing. Stop the run, and copy all of it again."
            )
        data = (part := Path(str(file)).with_name(name)).read_bytes()[size - offset :]
        size += len(data)
        yield part, data
