"""The record of how, and with what, a run was started and resumed."""

import json
import platform
import re
import sys
import time
from importlib import metadata
from pathlib import Path

from volery.common.files import writing
from volery.runs.folder import RunFolder

_PACKAGES = ("volery", "torch", "ray", "gymnasium", "numpy", "numba")


def record_start(folder: RunFolder) -> None:
    entry = {
        "format": 1,
        "time": time.time(),
        "command": [Path(sys.argv[0]).name, *map(_without_password, sys.argv[1:])],
        "python": platform.python_version(),
        "platform": platform.platform(),
        "versions": {name: next((d.version for d in metadata.distributions(name=name)), None) for name in _PACKAGES},
    }
    with writing(folder.starts), folder.starts.open("a") as file:
        file.write(json.dumps(entry) + "\n")


def _without_password(argument: str) -> str:
    return re.sub(r"(?<=://).*(?=@)|(?<=password=)[^&]*", "***", argument)
