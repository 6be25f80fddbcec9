"""The defaults that depend on the machine: how many actors and threads, and whether to mirror replay."""

from dataclasses import replace

from volery.common import machine
from volery.config.experiment import Experiment
from volery.config.regimes.base import DEFAULT_MAX_LAG
from volery.learner.backend.hardware import resolve_device

_CPU_UPDATE_SECONDS, _GPU_UPDATE_SECONDS = (2.5e-3, 1e-8), (6e-4, 4e-10)
"""The rough cost of an update: fixed seconds, and seconds for each pixel of its batch."""
_POLICY_SECONDS = {False: 1.5e-4, True: 1e-3}
"""The rough cost of one policy call, by whether the observation has images."""
_ACTOR_BYTES = 500 << 20
_MAX_CPU_MIRROR_BYTES = 500 * 10**6


def actors_needed(experiment: Experiment, step_seconds: float) -> int:
    """How many actors keep the learner busy, if each has a core."""
    config, has_images = experiment.config, bool(experiment.spec.images)
    on_gpu = config.learner.device.startswith("cuda") or (
        config.learner.device == "auto" and resolve_device("auto").type == "cuda"
    )
    seconds = step_seconds + _POLICY_SECONDS[has_images] / config.actors.envs
    pixels = config.algo.batch_size * experiment.spec.stack * sum(leaf.size for leaf in experiment.spec.images.values())
    per_update, per_pixel = _GPU_UPDATE_SECONDS if on_gpu else _CPU_UPDATE_SECONDS
    return experiment.regime.actors_needed(seconds, per_update + per_pixel * pixels, config.actors.envs)


def actor_count(experiment: Experiment, step_seconds: float) -> int:
    """The default of actors.count: `actors_needed`, limited by this machine's cores and memory.

    Each environment must also get enough steps to finish a few episodes.
    """
    config = experiment.config
    if config.algo.depends_on_actor_count:
        return config.actors.count
    # With more actors, the default of actors.max_lag would rise, and so depend on the machine.
    within_lag = max(2, int(DEFAULT_MAX_LAG / (2 * config.algo.updates_per_step * config.actors.envs)))
    cores = max(2, machine.cores() - learner_threads(experiment))
    memory = machine.memory_bytes() // 2 // _ACTOR_BYTES
    episodes = config.steps // (4 * config.actors.envs * (experiment.time_limit or 100))
    return max(1, min(actors_needed(experiment, step_seconds), cores, memory, episodes, within_lag))


def learner_threads(experiment: Experiment) -> int:
    config, cores = experiment.config, machine.cores()
    has_machine_to_itself = config.actors.colocate or experiment.regime.takes_turns
    default = min(cores, 8 if has_machine_to_itself else max(2, min(4, cores // 2)))
    if experiment.thread_limit and experiment.thread_limit.isdecimal() and not config.cluster:
        default = min(default, max(1, int(experiment.thread_limit)))
    return config.learner.threads or default


def mirror_bytes(experiment: Experiment) -> int:
    return sum(replace(layout, compress=False).bytes for layout in experiment.layouts())


def mirrors_on_cpu(experiment: Experiment) -> bool:
    """Whether a learner on a CPU keeps a mirror of replay. Inline, the shards are as near as a mirror would be."""
    config = experiment.config
    if not experiment.regime.samples_replay:
        return False
    if config.actors.colocate or config.replay.mirror is not None:
        return config.actors.colocate or bool(config.replay.mirror)
    return config.runtime == "ray" and mirror_bytes(experiment) <= _MAX_CPU_MIRROR_BYTES
