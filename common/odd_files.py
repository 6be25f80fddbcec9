"""For commands that go through many folders, of which any may have an odd name or odd files."""

import os
from pathlib import Path

from volery.common.errors import UserError


def printable(text: str | os.PathLike[str]) -> str:
    """Bytes of a name that are not UTF-8 are shown as escapes, such as caf\\xe9."""
    try:
        return os.fspath(text).encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:
        return os.fspath(text).encode(errors="backslashreplace").decode()


def refuse_special_files(*folders: Path) -> None:
    """Reading a pipe or a device might never end."""
    for folder in filter(Path.is_dir, folders):
        with os.scandir(folder) as entries:
            for entry in entries:
                if not (entry.is_file() or entry.is_dir()) and Path(entry).exists():
                    raise UserError(f"{printable(entry.path)} is not a regular file. Remove it.")
