"""Timing an environment, in a process of its own: it may hang or crash, which is for the actors to report."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from pydantic import TypeAdapter

from volery.actors.env_factory import EnvFactory, single_spaces
from volery.actors.envs import as_envs
from volery.actors.spaces import spec_from_spaces
from volery.actors.step_result import BatchedEnvs
from volery.common.files import write_atomically
from volery.common.roles import seeded_rng
from volery.common.signals import StopSignals
from volery.common.spec import Spec, random_actions

_STEPPING_SECONDS, _MOST_STEPS, _LONGEST_SECONDS = 0.2, 500, 20
_INTERRUPTING_SECONDS = 2
_CLOSING_SECONDS = 600  # a robot that has moved must be parked
_SOURCE_FILE, _RESULT, _CLOSING = "source.json", "result", "closing"
_SOURCE = TypeAdapter(EnvFactory)


def step_seconds(source: EnvFactory) -> float | None:
    """None if it could not be timed."""
    return None if (text := in_own_process(__name__, source)) is None else float(text)


def in_own_process(module: str, source: EnvFactory, *arguments: str) -> str | None:
    """What `module`, run as a script, gives to `serve`. None if it hung or failed."""
    with tempfile.TemporaryDirectory() as scratch:
        result, closing = Path(scratch, _RESULT), Path(scratch, _CLOSING)
        Path(scratch, _SOURCE_FILE).write_bytes(_SOURCE.dump_json(source))  # any user can read a command's arguments
        command = [sys.executable, "-P", "-m", module, scratch, *arguments]
        quiet, env = subprocess.DEVNULL, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen(command, env=env, stdin=quiet, stdout=quiet, stderr=quiet) as process:
            try:
                _wait(process, _LONGEST_SECONDS)
                if not closing.exists():
                    process.terminate()
                    _wait(process, _INTERRUPTING_SECONDS)
                deadline = time.monotonic() + _CLOSING_SECONDS
                while closing.exists() and process.poll() is None and time.monotonic() < deadline:
                    _wait(process, 0.1)
            finally:
                if process.poll() is None:
                    _end(psutil.Process(process.pid))
        return result.read_text() if result.exists() else None


def _wait(process: subprocess.Popen[bytes], seconds: float) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)


def _end(process: psutil.Process) -> None:
    """With the simulator that it may have started."""
    for each in (*process.children(recursive=True), process):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()


def _measure(envs: BatchedEnvs, spec: Spec) -> float:
    rng = seeded_rng(0, "timing")
    step_result, seconds, steps = envs.reset(list(range(envs.count))), 0.0, -1
    while seconds < _STEPPING_SECONDS and steps < _MOST_STEPS:
        actions, started = random_actions(spec.action, step_result.obs, rng), time.perf_counter()
        step_result, steps = envs.step(actions), steps + 1
        seconds += (time.perf_counter() - started) * (steps > 0)  # the first may compile or connect
    return seconds / steps / envs.count


def serve(measure: Callable[[EnvFactory, BatchedEnvs, Spec], str]) -> None:
    """The other end of `in_own_process`. `measure` gets the source, its environment and their spec."""
    scratch = Path(sys.argv[1])
    source = _SOURCE.validate_json((scratch / _SOURCE_FILE).read_bytes())
    env = source.make(1)
    with StopSignals(interrupting=True):
        try:
            spec = spec_from_spaces(*single_spaces(env), source.pixels)
            write_atomically(scratch / _RESULT, measure(source, as_envs(env, spec), spec).encode(), durable=False)
        finally:
            (scratch / _CLOSING).touch()
            env.close()
            (scratch / _CLOSING).unlink()


if __name__ == "__main__":
    serve(lambda _, envs, spec: str(_measure(envs, spec)))
