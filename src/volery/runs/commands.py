"""Commands for a live run, left as files in its folder: whoever may write there may give them, from any host."""

from volery.runs.folder import RunFolder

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
