"""Where a command writes its result."""

from pathlib import Path

from volery.common.errors import UserError


def output_path(text: str, *suffixes: str) -> Path:
    """Checked before any work is done. Its folder is made."""
    path = Path(text).expanduser().resolve()
    if path.is_dir():
        raise UserError(f"{text} is a folder. Name a file.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise UserError(f"{text} must be a file whose name ends in {' or '.join(suffixes)}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{text} cannot be written: {error.strerror}.") from error
    return path
