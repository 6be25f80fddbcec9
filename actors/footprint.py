"""The memory of each further environment, and the length of its episodes: measured in a process of its own."""

import contextlib
import sys
import time

import psutil

from volery.actors.env_factory import EnvFactory
from volery.actors.envs import make_envs
from volery.actors.step_result import BatchedEnvs
from volery.actors.timing import in_own_process, serve
from volery.common import machine
from volery.common.roles import seeded_rng
from volery.common.settings import Record
from volery.common.spec import Spec, random_actions

_SECONDS, _FEWEST_STEPS, _MOST_STEPS, _FEWEST_EPISODES = 0.5, 4, 2_000, 2
_CLEAR_BYTES, _MOST_ENVS = 32 << 20, 512


class EnvFootprint(Record):
    env_bytes: int = 0
    reserved_bytes: int = 0
    """The address space that each maps beyond that, as MuJoCo does for its arena."""
    episode_steps: float | None = None
    """The mean, with random actions, if enough episodes ended."""


def measure_footprint(source: EnvFactory, envs_per_actor: int, total_envs: int) -> EnvFootprint:
    """Nothing is counted for an environment that hangs or fails, which is for the actors to report."""
    text = in_own_process(__name__, source, str(envs_per_actor), str(total_envs))
    return EnvFootprint.model_validate_json(text) if text else EnvFootprint()


def _episode_steps(envs: BatchedEnvs, spec: Spec) -> float | None:
    rng, deadline = seeded_rng(0, "footprint"), time.monotonic() + _SECONDS
    result, steps, episodes = envs.reset(list(range(envs.count))), 0, 0
    for taken in range(_MOST_STEPS):
        if taken >= _FEWEST_STEPS and time.monotonic() > deadline:
            break
        result = envs.step(random_actions(spec.action, result.obs, rng))
        steps, episodes = steps + int(result.stepped.sum()), episodes + int(result.is_first.sum())
    return steps / episodes if steps and episodes >= _FEWEST_EPISODES else None


def _env_bytes(source: EnvFactory, spec: Spec, envs_per_actor: int, total_envs: int) -> tuple[int, int]:
    """More are made as an actor would, until their memory stands out from the noise or the run has no more."""
    grown, deadline, made = machine.growth_meter(), time.monotonic() + _SECONDS, 0
    mapped, most = psutil.Process().memory_info().vms, min(_MOST_ENVS, total_envs)
    with contextlib.ExitStack() as opened:
        while not made or (made < most and grown() < _CLEAR_BYTES and time.monotonic() < deadline):
            envs = make_envs(
                source, spec, min(envs_per_actor, made or 1, most - made), training=True, first_index=1 + made
            )
            opened.callback(envs.close)
            envs.reset(list(range(envs.count)))
            made += envs.count
        return grown() // made, max(0, psutil.Process().memory_info().vms - mapped - grown()) // made


def _measure(source: EnvFactory, envs: BatchedEnvs, spec: Spec) -> str:
    episode_steps = _episode_steps(envs, spec)
    used, reserved = _env_bytes(source, spec, int(sys.argv[2]), int(sys.argv[3]))
    return EnvFootprint(env_bytes=used, reserved_bytes=reserved, episode_steps=episode_steps).model_dump_json()


if __name__ == "__main__":
    serve(_measure)
