"""The errors that Volery reports without a traceback of its own."""

import difflib
import traceback
from collections.abc import Iterable
from pathlib import Path

from volery.common.secrets import redact_text


class _RedactedError(Exception):
    def __str__(self) -> str:
        return redact_text(super().__str__())


class UserError(_RedactedError):
    """The user's input is wrong. The message names the thing, the cause and the fix."""


class RunFailed(_RedactedError):
    """The run cannot go on, and restarting the role that raised this would not help."""


class BufferFull(RunFailed):
    """A client holds as many undelivered steps as it may. None of them is lost."""


def summarize_error(error: BaseException) -> str:
    """The error's type and message, with the file and line where it was raised."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if isinstance(error, SyntaxError) else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return f"{type(error).__name__}: {redact_text(str(error))[:500]}{where}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name most like `name`, with a leading space; empty if none is close."""
    by_folded = {option.casefold(): option for option in known}
    close = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]}?" if close else ""
