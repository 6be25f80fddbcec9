"""Warnings about an experiment that will run, but perhaps not as meant."""

from collections.abc import Iterator

from volery.common.picture import WHAT_AN_IMAGE_IS
from volery.common.spec import by_column
from volery.config.experiment import Experiment

_LOOKS_LIKE_AN_IMAGE = 16


def doubts(experiment: Experiment) -> list[str]:
    return [*experiment.config.algo.warnings(), *_about_length(experiment), *_about_observations(experiment)]


def _about_length(experiment: Experiment) -> Iterator[str]:
    config, envs, round_steps = experiment.config, experiment.total_envs, experiment.needs.round_steps
    if not experiment.is_offline and config.steps / envs < (experiment.time_limit or 100):
        yield (
            f"{config.steps:,} steps over {envs:,} environments is {config.steps // envs:,} "
            "each, which may be too few for episodes to finish. Use more steps, or fewer actors or envs."
        )
    if experiment.pacing.total_updates == 0:
        cause = f"a round of {round_steps:,}" if round_steps else f"the warm-up of {config.algo.warmup_steps:,}"
        yield f"{cause} steps leaves no update: nothing will be learned."


def _about_observations(experiment: Experiment) -> Iterator[str]:
    pixels, leaves = experiment.config.pixels, experiment.spec.observation
    declared = by_column(pixels.per_key, leaves, "pixels.per_key")
    for name, leaf in leaves.items():
        if not leaf.picture and name not in declared and sum(side >= _LOOKS_LIKE_AN_IMAGE for side in leaf.shape) >= 2:
            yield f"{name} is not taken as an image, and will be flattened. {WHAT_AN_IMAGE_IS}"
        elif leaf.picture and leaf.shape[0] == 4 and leaf.picture.channels_last and not pixels.stack:
            yield f"the 4 channels of {name} are taken as a stack of frames. If not, set --pixels.stack."
