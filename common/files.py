"""Writing to the run folder so that a kill at any moment leaves the old content or the new."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from volery.common.errors import RunFailed


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A full or unwritable disk ends the run: no restart would get past it."""
    try:
        yield
    except OSError as error:
        raise RunFailed(f"cannot write {path}: {error.strerror or error}.") from error


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """With `durable`, the file also survives the loss of the machine."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
