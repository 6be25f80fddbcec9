"""Commands for a live run, left as files in its folder: whoever may write there may give them, from any host."""

from volery.common.files import write_atomically, writing
from volery.runs.folder import RunFolder

STOP, SCALE = "stop", "scale"


def send(folder: RunFolder, command: str, argument: int = 0) -> None:
    write_atomically(folder.commands / command, str(argument).encode(), durable=False)


def is_pending(folder: RunFolder, command: str) -> bool:
    return (folder.commands / command).exists()


def take(folder: RunFolder, command: str) -> int | None:
    """The command's argument, if it was given since the last call."""
    if not is_pending(folder, command):
        return None
    with writing(folder.commands):
        taken = (folder.commands / command).replace(folder.commands / f".{command}")
        text = taken.read_bytes().strip()
        taken.unlink()
    return int(text) if text.isdigit() else 0
