"""How many actors an environment needs."""

import math

from volery.common import machine
from volery.config.experiment import DEFAULT_LAG, Experiment
from volery.learner.backend.hardware import resolve_device

_ON_A_CPU, _ON_A_GPU = (2.5e-3, 1e-8), (6e-4, 4e-10)
"""Roughly the seconds for an update, and for each pixel of its batch."""
_POLICY_SECONDS = {False: 3e-4, True: 1e-3}
_ROUND_SECONDS, _STREAM_STEPS = 0.1, 32
_ACTOR_BYTES = 500 << 20


def actors_needed(experiment: Experiment, step_seconds: float) -> int:
    """To keep the learner busy, if each has a core."""
    config, has_images = experiment.config, bool(experiment.spec.images)
    on_gpu = config.learner.device.startswith("cuda") or (
        config.learner.device == "auto" and resolve_device("auto").type == "cuda"
    )
    seconds = step_seconds + _POLICY_SECONDS[has_images] / config.actors.envs
    if round_steps := experiment.needs.round_steps:  # the two take turns, so more always help, until streams get short
        return max(
            1,
            min(math.ceil(round_steps * seconds / _ROUND_SECONDS), round_steps // (_STREAM_STEPS * config.actors.envs)),
        )
    pixels = config.algo.batch_size * experiment.spec.stack * sum(leaf.size for leaf in experiment.spec.images.values())
    each, per_pixel = _ON_A_GPU if on_gpu else _ON_A_CPU
    wanted = 1 / (config.algo.updates_per_step * (each + per_pixel * pixels))  # steps per second
    return math.ceil(wanted * seconds)


def actor_count(experiment: Experiment, step_seconds: float) -> int:
    """No more than have a core and memory here, and steps enough to finish a few episodes each."""
    config = experiment.config
    if config.algo.depends_on_actor_count:
        return config.actors.count
    # With more, the default of actors.max_lag would rise, and so follow the machine.
    within_lag = max(2, int(DEFAULT_LAG / (2 * config.algo.updates_per_step * config.actors.envs)))
    cores = max(2, machine.cores() - learner_threads(experiment))
    memory = machine.memory_bytes() // 2 // _ACTOR_BYTES
    episodes = config.steps // (4 * config.actors.envs * (experiment.time_limit or 100))
    return max(1, min(actors_needed(experiment, step_seconds), cores, memory, episodes, within_lag))


def learner_threads(experiment: Experiment) -> int:
    return experiment.config.learner.threads or max(1, min(4, machine.cores() // 2))
