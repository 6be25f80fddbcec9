"""Checking the path that a command is to write its result to."""

import os
from pathlib import Path

from volery.common.errors import UserError
from volery.common.locations import AnyPath, Location, locate, storage_at
from volery.demos.file import holds_demos
from volery.runs.folder import RESERVED_NAMES, RunFolder


def output_path(text: AnyPath, *suffixes: str, made_from: Path | None = None) -> Location:
    """Checks the path or address, and creates its folder. Call it before doing any work."""
    file = storage_at(path := locate(text).resolve())
    if path.is_dir() if isinstance(path, Path) else file.exists() and not file.is_file():
        raise UserError(f"{text} is a folder. Name a file.")
    if made_from and isinstance(path, Path) and path.exists() and path.samefile(made_from):
        raise UserError(f"{text} is the input too, which would be lost. Choose another name.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise UserError(f"{text} must be a file whose name ends in {' or '.join(suffixes)}.")
    refuse_if_irreplaceable(locate(text))
    try:
        if isinstance(path, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{text} cannot be written: {error.strerror}.") from error
    return path


def refuse_if_irreplaceable(path: Location) -> None:
    """Refuses to overwrite a run's files or recorded demonstrations. Both ends of a symlink are checked."""
    as_typed = Path(os.path.abspath(path)) if isinstance(path, Path) else path  # noqa: PTH100
    for each in dict.fromkeys([path.resolve(), path.parent.resolve() / path.name, as_typed]):
        for part in each, *each.parents:
            folder = RunFolder(part.parent)
            if part.name.lower() in RESERVED_NAMES and (
                folder.starts.exists() or (folder.holds_run and folder.config.exists())
            ):
                raise UserError(f"{path} is among the files of the run {folder}. Choose another place.")
    if (file := storage_at(path)).is_file() and holds_demos(file):
        raise UserError(f"{path} holds recorded demonstrations. Choose another name, or delete it first.")
