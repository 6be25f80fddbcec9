"""Timing an environment, in a process of its own: it may hang or crash, which is for the actors to report."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from pydantic import TypeAdapter

from volery.actors.envs import as_envs
from volery.actors.source import EnvSource, single_spaces
from volery.actors.spaces import describe
from volery.common.masks import random_actions

_STEPPING_SECONDS, _MOST_STEPS, _LONGEST_SECONDS = 0.2, 500, 20
_SOURCE = TypeAdapter(EnvSource)


def step_seconds(source: EnvSource) -> float | None:
    """None if it could not be timed."""
    with tempfile.NamedTemporaryFile("w+") as result:
        command = [sys.executable, "-P", "-m", __name__, _SOURCE.dump_json(source).decode(), result.name]
        quiet, env = subprocess.DEVNULL, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen(command, env=env, stdin=quiet, stdout=quiet, stderr=quiet) as process:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_LONGEST_SECONDS)
            finally:
                if process.poll() is None:
                    _end(psutil.Process(process.pid))
        return float(text) if (text := result.read()) else None


def _end(process: psutil.Process) -> None:
    """With the simulator that it may have started."""
    for each in (*process.children(recursive=True), process):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()


def _measure(source: EnvSource) -> float:
    env, rng = source.make(1), np.random.default_rng(0)
    spec = describe(*single_spaces(env), source.pixels)
    with contextlib.closing(as_envs(env, spec)) as envs:
        outcome, seconds, steps = envs.reset(list(range(envs.count))), 0.0, -1
        while seconds < _STEPPING_SECONDS and steps < _MOST_STEPS:
            actions, started = random_actions(spec.action, outcome.obs, rng), time.perf_counter()
            outcome, steps = envs.step(actions), steps + 1
            seconds += (time.perf_counter() - started) * (steps > 0)  # the first may compile or connect
        return seconds / steps / envs.count


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(str(_measure(_SOURCE.validate_json(sys.argv[1]))))
