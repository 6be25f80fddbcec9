"""The other libraries, each installed into an environment of its own. The scripts beside this file run in those."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
_MUJOCO = ("gymnasium[mujoco]", "torch==2.13.0")
PACKAGES = {
    "sbx": ("sbx-rl", *_MUJOCO),
    "rllib": ("ray[rllib]~=2.61.0", *_MUJOCO),
    "cpprb": ("cpprb",),
    "rsl_rl": ("rsl-rl-lib", "gymnasium", "torch==2.13.0"),
    "sample_factory": ("sample-factory", "torch==2.13.0"),
}
"""SBX brings Stable-Baselines3 with it."""


@functools.cache
def python(environment: str) -> Path:
    program = HERE.parent / ".peers" / environment / "bin" / "python"
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", program.parents[1]], check=True)
    subprocess.run([program, "-m", "pip", "install", "--quiet", *PACKAGES[environment]], check=True)
    return program


def run(environment: str, script: str, **arguments: Any) -> dict[str, Any]:
    """The script gets its arguments as JSON, and prints its result as the last line."""
    command = [python(environment), "-P", HERE / script, json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])
