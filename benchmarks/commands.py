"""Running the `volery` command, as every benchmark here does."""

import json
import subprocess
import sys
from pathlib import Path

VOLERY = [sys.executable, "-m", "volery"]


def volery(*arguments: object) -> str:
    result = subprocess.run([*VOLERY, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout


def mean_return(folder: Path, episodes: int = 100) -> float:
    return float(json.loads(volery("eval", folder, "--episodes", episodes, "--json"))["mean_return"])
