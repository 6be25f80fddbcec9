"""starts.jsonl: the command, package versions and code fingerprint of each start and resume of a run."""

import contextlib
import json
import platform
import sys
import time
from importlib import metadata
from pathlib import Path

from volery.common.secrets import redacted_command
from volery.common.storage import line_appender
from volery.runs.fingerprint import CodeFingerprint, changed_modules
from volery.runs.folder import RunFolder
from volery.runs.status import Status

_PACKAGES = ("volery", "torch", "ray", "gymnasium", "numpy", "numba")


def changed_code(folder: RunFolder, code: CodeFingerprint, since_training: bool = True) -> list[str]:
    """The modules that have changed since the run's latest start that had steps left to train.

    With `since_training` false, the latest start of any kind is used. Format 1 recorded no code, so none differs.
    """
    before = None
    with contextlib.suppress(FileNotFoundError), folder.starts.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # a kill left the line incomplete
                start = json.loads(line)
                before = start.get("code") if start.get("trains") or not since_training else before
    return [] if before is None else changed_modules(before, code)


def record_start(
    folder: RunFolder, status: Status, code: CodeFingerprint, changed: list[str], env_id: str | None = None
) -> None:
    entry = {
        "format": 2,
        "time": time.time(),
        "command": [Path(sys.argv[0]).name, *redacted_command(sys.argv[1:])],
        "python": platform.python_version(),
        "platform": platform.platform(),
        "versions": {name: next((d.version for d in metadata.distributions(name=name)), None) for name in _PACKAGES},
        "steps": status.steps,
        "updates": status.updates,
        "trains": status.position < status.steps,
        "env_id": env_id,
        "code": code,
        "changed_code": changed,
    }
    with contextlib.closing(line_appender(folder.starts)) as file:
        file.append(json.dumps(entry).encode() + b"\n", durable=True)
