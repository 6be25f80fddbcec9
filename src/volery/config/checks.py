"""Checking an experiment before it starts: errors if it cannot work, and warnings if it may not work as meant."""

from collections.abc import Iterator
from dataclasses import replace

from volery.actors.config import AtariConfig
from volery.actors.env_factory import EnvFactory, EnvInfo
from volery.common.errors import UserError, summarize_error
from volery.common.image import IMAGE_HELP
from volery.common.replay import INFO_PREFIX
from volery.common.spec import Spec, keys_to_columns
from volery.config.experiment import Experiment
from volery.config.memory.allocations import TooLarge, dry_build
from volery.config.memory.limits import check_memory
from volery.config.regimes import regime_for
from volery.config.schema import Config
from volery.learner.algorithms import find_algorithm
from volery.learner.algorithms.base import Requirements
from volery.learner.backend.hardware import resolve_device, with_torch_defaults
from volery.learner.networks.actions import UnsupportedSpace
from volery.learner.networks.encoders import Encoder
from volery.learner.networks.policy import Policy


def build_experiment(config: Config, facts: EnvInfo | None = None) -> Experiment:
    source = config.env_factory
    facts = facts or source.probe()
    needs = _needs(config, facts.spec)
    if config.atari != AtariConfig() and not source.name.is_atari:
        raise UserError(f"there are atari settings, from a preset or given, but {config.env} is not an ALE game.")
    _check_data(config, needs)
    source = _with_rewards_from_info(source, needs)
    _check_capacity(config, needs)
    _check_runtime(config, source.name.is_importable)
    return Experiment(
        config, source, facts.spec, facts.time_limit, needs, facts.registered, facts.classes, facts.first_bytes
    )


def check_machine(experiment: Experiment) -> None:
    """Refuse what this machine cannot run. On a cluster, others do the running."""
    if not experiment.config.cluster:
        resolve_device(experiment.config.learner.device)
        check_memory(experiment)


@with_torch_defaults
def _needs(config: Config, spec: Spec) -> Requirements:
    try:
        config.algo.check_images(spec)
        needs = find_algorithm(config.algorithm).needs(config.algo, spec)
        _try_policy(config, spec)
    except UnsupportedSpace as error:
        needed, found, way_out = error.args
        name = config.algorithm + (f" over {over}" if (over := getattr(config.algo, "learner", None)) else "")
        raise UserError(f"{name} needs {needed}, but {config.env} has {found}.\n{way_out}") from None
    return needs


def _try_policy(config: Config, spec: Spec) -> None:
    """So that what it cannot take is refused before the run starts."""
    try:
        policy = dry_build(
            lambda: find_algorithm(config.algorithm).make_policy(config.algo, spec), config.has_own_model
        )
    except TooLarge:  # `check_memory` names the setting
        return
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"the policy of {config.algorithm} cannot be made: {summarize_error(error)}") from error
    if not isinstance(policy, Policy) or not isinstance(getattr(policy, "encoder", None), Encoder):
        raise UserError(
            f"make_policy of {config.algorithm} must give a volery.Policy, with a volery.Encoder as encoder."
        )


def _check_data(config: Config, needs: Requirements) -> None:
    name = config.algorithm
    if needs.demonstrations and not config.demos:
        raise UserError(f"{name} learns from demonstrations.\nGive them with --demos; `volery record` makes some.")
    if config.algo.demo_share and not config.demos:
        raise UserError("algo.demo_share is set, but there are no --demos.")
    regime_for(config).check(config, needs)


def _with_rewards_from_info(source: EnvFactory, needs: Requirements) -> EnvFactory:
    learned = tuple(name.removeprefix(INFO_PREFIX) for name in needs.window.extras if name.startswith(INFO_PREFIX))
    if learned and source.pixels.action_repeat > 1:
        raise UserError(
            f"{learned[0]} is learned from info, of which pixels.action_repeat keeps only the last.\n"
            "Repeat actions inside the environment, summing it there, and give --pixels.action-repeat 1."
        )
    return replace(source, info_keys=tuple(dict.fromkeys(source.info_keys + learned)), reward_keys=learned)


def _check_capacity(config: Config, needs: Requirements) -> None:
    capacity = config.replay.capacity
    if config.algo.warmup_steps > capacity:
        raise UserError(
            f"algo.warmup_steps is {config.algo.warmup_steps:,}, but replay.capacity holds only {capacity:,}.\n"
            "Shorten the warm-up, or raise the capacity."
        )
    if capacity < config.replay.shards * needs.window.horizon:
        raise UserError(
            f"replay.capacity is {capacity:,}, too few steps for {config.replay.shards} shards with windows of "
            f"{needs.window.horizon}.\nRaise the capacity."
        )


def _check_runtime(config: Config, is_importable: bool) -> None:
    if config.runtime == "ray" and (not is_importable or "__main__" in config.modules):
        raise UserError(
            f"{'a class in the settings' if is_importable else config.env} is known only to this script or "
            "notebook, so Ray's processes could not make it.\n"
            'Put it in a module and name it as module:Name, or train in one process, with runtime="inline".'
        )
    if config.address and config.runtime == "inline":
        raise UserError("--address names a Ray cluster, but the runtime is inline. Leave out one of the two.")


_LOOKS_LIKE_AN_IMAGE = 16


def experiment_warnings(experiment: Experiment) -> list[str]:
    return [*experiment.config.algo.warnings(), *_about_length(experiment), *_about_observations(experiment)]


def _about_length(experiment: Experiment) -> Iterator[str]:
    config, envs, regime = experiment.config, experiment.total_envs, experiment.regime
    if regime.collects_steps and config.steps / envs < (experiment.time_limit or 100):
        yield (
            f"{config.steps:,} steps over {envs:,} environments is {config.steps // envs:,} "
            "each, which may be too few for episodes to finish. Use more steps, or fewer actors or envs."
        )
    if regime.total_updates == 0:
        yield (
            f"the first update is due after {regime.first_update_step:,} steps, but --steps is {config.steps:,}: "
            "nothing will be learned."
        )


def _about_observations(experiment: Experiment) -> Iterator[str]:
    pixels, leaves = experiment.config.pixels, experiment.spec.observation
    declared = keys_to_columns(pixels.per_key, leaves, "pixels.per_key")
    for name, leaf in leaves.items():
        if not leaf.picture and name not in declared and sum(side >= _LOOKS_LIKE_AN_IMAGE for side in leaf.shape) >= 2:
            yield f"{name} is not taken as an image, and will be flattened. {IMAGE_HELP}"
        elif leaf.picture and leaf.shape[0] == 4 and leaf.picture.channels_last and not pixels.stack:
            yield f"the 4 channels of {name} are taken as a stack of frames. If not, set --pixels.stack."
