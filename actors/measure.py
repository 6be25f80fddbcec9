"""Measuring an environment before a run: the time of a step, its memory, and the length of its episodes.

Each measurement runs this module as a subprocess, because the environment may hang or crash. Then there is no result,
and the failure is left for the actors to report. The two processes talk through files in a temporary folder.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cloudpickle
import psutil

from volery.actors.env_factory import EnvFactory, single_spaces
from volery.actors.envs import as_envs, make_envs
from volery.actors.spaces import spec_from_spaces
from volery.actors.step_result import BatchedEnvs
from volery.common import machine
from volery.common.locations import write_atomically
from volery.common.roles import seeded_rng
from volery.common.settings import JsonModel
from volery.common.signals import StopSignals
from volery.common.spec import Spec, random_actions

_TIMING_SECONDS, _MAX_TIMING_STEPS = 0.2, 500
_FOOTPRINT_SECONDS, _MIN_FOOTPRINT_STEPS, _MAX_FOOTPRINT_STEPS, _MIN_EPISODES = 0.5, 4, 2_000, 2
_MEASURABLE_BYTES, _MAX_ENVS = 32 << 20, 512

_TIMEOUT_SECONDS, _TERMINATE_TIMEOUT_SECONDS = 20, 2
_CLOSE_TIMEOUT_SECONDS = 600  # a robot that has moved must be parked
_FACTORY_FILE, _RESULT_FILE, _CLOSING_FILE = "factory", "result", "closing"


class EnvFootprint(JsonModel):
    """What the memory estimate needs to know about an environment."""

    env_bytes: int = 0
    """The memory that each environment after the first takes."""
    reserved_bytes: int = 0
    """The address space that each maps beyond that, as MuJoCo does for its arena."""
    episode_steps: float | None = None
    """The mean episode length with random actions. None if too few episodes ended."""


def step_seconds(factory: EnvFactory) -> float | None:
    """The mean time of one environment's step, or None if the environment hung or failed."""
    text = _run_subprocess(factory, "step_seconds")
    return None if text is None else float(text)


def measure_footprint(factory: EnvFactory, envs_per_actor: int, total_envs: int) -> EnvFootprint:
    """Returns an empty footprint if the environment hung or failed."""
    text = _run_subprocess(factory, "footprint", envs_per_actor, total_envs)
    return EnvFootprint.model_validate_json(text) if text else EnvFootprint()


def _run_subprocess(factory: EnvFactory, measurement: str, *arguments: int) -> str | None:
    """Returns the result of one of `_MEASUREMENTS`, or None if the subprocess hung or failed."""
    with tempfile.TemporaryDirectory() as scratch:
        result, closing = Path(scratch, _RESULT_FILE), Path(scratch, _CLOSING_FILE)
        # In a file, as env_kwargs may hold secrets, and any user can read a command's arguments.
        Path(scratch, _FACTORY_FILE).write_bytes(cloudpickle.dumps(factory))
        command = [sys.executable, "-P", "-m", __name__, scratch, measurement, *map(str, arguments)]
        quiet, env = subprocess.DEVNULL, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen(command, env=env, stdin=quiet, stdout=quiet, stderr=quiet) as process:
            try:
                _wait(process, _TIMEOUT_SECONDS)
                if not closing.exists():
                    process.terminate()
                    _wait(process, _TERMINATE_TIMEOUT_SECONDS)
                deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
                while closing.exists() and process.poll() is None and time.monotonic() < deadline:
                    _wait(process, 0.1)
            finally:
                if process.poll() is None:
                    _kill_with_children(psutil.Process(process.pid))
        return result.read_text() if result.exists() else None


def _wait(process: subprocess.Popen[bytes], seconds: float) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)


def _kill_with_children(process: psutil.Process) -> None:
    """The environment may have started a simulator."""
    for each in (*process.children(recursive=True), process):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()


# The rest runs in the subprocess.


def _step_seconds(factory: EnvFactory, envs: BatchedEnvs, spec: Spec) -> str:
    rng = seeded_rng(0, "timing")
    result, seconds, steps = envs.reset(list(range(envs.count))), 0.0, -1
    while seconds < _TIMING_SECONDS and steps < _MAX_TIMING_STEPS:
        actions, started = random_actions(spec.action, result.obs, rng), time.perf_counter()
        result, steps = envs.step(actions), steps + 1
        seconds += (time.perf_counter() - started) * (steps > 0)  # the first step may compile or connect
    return str(seconds / steps / envs.count)


def _footprint(factory: EnvFactory, envs: BatchedEnvs, spec: Spec, envs_per_actor: int, total_envs: int) -> str:
    episode_steps = _episode_steps(envs, spec)
    used, reserved = _env_bytes(factory, spec, envs_per_actor, total_envs)
    return EnvFootprint(env_bytes=used, reserved_bytes=reserved, episode_steps=episode_steps).model_dump_json()


def _episode_steps(envs: BatchedEnvs, spec: Spec) -> float | None:
    rng, deadline = seeded_rng(0, "footprint"), time.monotonic() + _FOOTPRINT_SECONDS
    result, steps, episodes = envs.reset(list(range(envs.count))), 0, 0
    for taken in range(_MAX_FOOTPRINT_STEPS):
        if taken >= _MIN_FOOTPRINT_STEPS and time.monotonic() > deadline:
            break
        result = envs.step(random_actions(spec.action, result.obs, rng))
        steps, episodes = steps + int(result.stepped.sum()), episodes + int(result.is_first.sum())
    return steps / episodes if steps and episodes >= _MIN_EPISODES else None


def _env_bytes(factory: EnvFactory, spec: Spec, envs_per_actor: int, total_envs: int) -> tuple[int, int]:
    """Returns the used and the reserved bytes of one more environment.

    Environments are made as an actor makes them, until their memory stands out from the noise or the run has no more.
    """
    grown, deadline, made = machine.growth_meter(), time.monotonic() + _FOOTPRINT_SECONDS, 0
    mapped, limit = psutil.Process().memory_info().vms, min(_MAX_ENVS, total_envs)
    with contextlib.ExitStack() as opened:
        while not made or (made < limit and grown() < _MEASURABLE_BYTES and time.monotonic() < deadline):
            count = min(envs_per_actor, made or 1, limit - made)
            envs = make_envs(factory, spec, count, training=True, first_index=1 + made)
            opened.callback(envs.close)
            envs.reset(list(range(envs.count)))
            made += envs.count
        return grown() // made, max(0, psutil.Process().memory_info().vms - mapped - grown()) // made


_MEASUREMENTS: dict[str, Callable[..., str]] = {"step_seconds": _step_seconds, "footprint": _footprint}


def _main(scratch: str, measurement: str, *arguments: str) -> None:
    factory = cloudpickle.loads(Path(scratch, _FACTORY_FILE).read_bytes())
    env = factory.make(1)
    with StopSignals(interrupting=True):
        try:
            spec = spec_from_spaces(*single_spaces(env), factory.pixels)
            result = _MEASUREMENTS[measurement](factory, as_envs(env, spec), spec, *map(int, arguments))
            write_atomically(Path(scratch, _RESULT_FILE), result.encode(), durable=False)
        finally:
            Path(scratch, _CLOSING_FILE).touch()
            env.close()
            Path(scratch, _CLOSING_FILE).unlink()


if __name__ == "__main__":
    _main(*sys.argv[1:])
