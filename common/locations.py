"""From a path or an s3:// address, as a user gives it, to its storage."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from volery.common.bucket.path import BucketPath
from volery.common.errors import UserError
from volery.common.files import LocalStorage, writing
from volery.common.storage import Storage

Location = Path | BucketPath
AnyPath = str | os.PathLike[str] | BucketPath

_SCHEME = re.compile(r"(s3|[a-z][a-z0-9+]+(?=://)):/", re.IGNORECASE)


def locate(path: AnyPath) -> Location:
    """Expands ~, and resolves nothing."""
    if isinstance(path, BucketPath):
        return path
    if not (scheme := _SCHEME.match(text := os.fspath(path))):
        return Path(text).expanduser()
    if scheme[1].lower() != "s3":
        raise UserError(f"{scheme[1]}:// addresses cannot be used. Give a path, or s3://BUCKET/PATH.")
    return BucketPath.parse(text)


def storage_at(path: AnyPath) -> Storage:
    if isinstance(location := locate(path), Path):
        return LocalStorage(location)
    from volery.common.bucket.storage import BucketStorage

    return BucketStorage(location)


def relative_name(path: Location, root: Location) -> str:
    """The path from `root` to something in it. Empty for `root` itself."""
    return str(path).removeprefix(str(root)).lstrip("/")


def write_atomically(path: Location, data: bytes, *, durable: bool = True, private: bool = False) -> None:
    """Writes all of the data or none of it. Use it for files outside a run folder, which need no claim."""
    storage_at(path).write(data, durable=durable, private=private)


@contextlib.contextmanager
def on_disk(path: AnyPath) -> Iterator[Path]:
    """For a library that reads only from a path. What is in a bucket is downloaded, and deleted afterwards."""
    if isinstance(location := locate(path), Path):
        yield location
        return
    with tempfile.TemporaryDirectory(prefix="volery-") as scratch:
        _download(storage_at(location), copy := Path(scratch, location.name))
        yield copy


def _download(source: Storage, target: Path) -> None:
    if source.is_file():
        with source.open("rb") as content, writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)
    else:
        for entry in source.iterdir():
            _download(entry, target / entry.name)
