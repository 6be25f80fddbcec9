"""Checking an experiment before it starts: errors if it cannot work, and warnings if it may not work as meant."""

from collections.abc import Iterator
from dataclasses import replace

from volery.actors.config import AtariConfig
from volery.actors.env_factory import EnvFactory, EnvInfo
from volery.actors.translated import translated_columns
from volery.common.chunk import MAX_ENVS
from volery.common.errors import UserError, summarize_error
from volery.common.image import IMAGE_HELP
from volery.common.python_objects import require_sendable
from volery.common.replay import INFO_PREFIX
from volery.common.spec import Spec, keys_to_columns
from volery.config.experiment import Experiment
from volery.config.memory.allocations import NetworkTooLarge, dry_build
from volery.config.memory.limits import check_memory
from volery.config.probing import PROBE, probe_here
from volery.config.regimes import regime_for
from volery.config.schema import Config
from volery.config.sources import check_hindsight, check_sources
from volery.learner.algorithms import find_algorithm
from volery.learner.algorithms.base import Requirements
from volery.learner.backend.hardware import resolve_device, with_torch_defaults
from volery.learner.networks.actions import UnsupportedSpace
from volery.learner.networks.encoders import Encoder
from volery.learner.networks.policy import Policy

_MIN_IMAGE_LIKE_SIDE = 16


def build_experiment(config: Config, env_info: EnvInfo | None = None) -> Experiment:
    """Raises UserError if the config cannot work. Without `env_info`, the environment is made to find it."""
    env_info = env_info or PROBE.get()(config)
    env_factory = replace(config.env_factory, may_be_tensor_env=env_info.is_tensor_env)
    needs = _requirements(config, env_info.spec)
    if config.atari != AtariConfig() and not env_factory.name.is_atari:
        raise UserError(f"atari settings were given or set by a preset, but {config.env} is not an ALE game.")
    check_sources(config, needs)
    check_hindsight(config, needs.window, env_info)
    env_factory = _with_rewards_from_info(env_factory, needs)
    _check_capacity(config, needs)
    _check_keys(config, env_info.spec)
    _check_colocation(config)
    _check_agents(config, env_info.agents)
    _check_runtime(config, env_factory)
    return Experiment(
        config,
        env_factory,
        env_info.spec,
        env_info.time_limit,
        needs,
        env_info.registered,
        env_info.classes,
        env_info.first_bytes,
        env_info.is_tensor_env,
        env_info.agents or 1,
        _in_evaluation_env(config, env_info.spec),
    )


def _in_evaluation_env(config: Config, spec: Spec) -> Experiment | None:
    there = config.for_evaluation
    if not config.eval.every or (there.env, there.env_kwargs) == (config.env, config.env_kwargs):
        return None
    env_info = probe_here(there)
    if not env_info.spec.ordered_like(spec).matches(spec):
        raise UserError(f"the evaluation's environment, {there.env}, does not have the spaces of {config.task_name}.")
    return build_experiment(there, replace(env_info, spec=spec))


def check_machine(experiment: Experiment) -> None:
    """Raises UserError if this machine lacks the device or the memory. A run on a cluster is not checked."""
    if not experiment.config.cluster:
        resolve_device(experiment.config.learner.device)
        check_memory(experiment)


@with_torch_defaults
def _requirements(config: Config, spec: Spec) -> Requirements:
    try:
        config.algo.check_observation(spec)
        needs = find_algorithm(config.algorithm).needs(config.algo, spec)
        _check_policy(config, spec)
    except UnsupportedSpace as error:
        needed, found, fix = error.args
        name = config.algorithm + (f" over {learner}" if (learner := getattr(config.algo, "learner", None)) else "")
        if not regime_for(config).collects_steps:
            fix += " Of the algorithms that need no environment, bc takes any action space."
        elif config.listen:
            fix += " On-policy algorithms cannot take clients, though."
        raise UserError(f"{name} needs {needed}, but {config.task_name} has {found}.\n{fix}") from None
    return needs


def _check_policy(config: Config, spec: Spec) -> None:
    """Builds the policy once, so that an input that it cannot take is refused before the run starts."""
    try:
        policy = dry_build(
            lambda: find_algorithm(config.algorithm).make_policy(config.algo, spec), config.has_own_model
        )
    except NetworkTooLarge:  # `check_memory` names the setting
        return
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"the policy of {config.algorithm} cannot be made: {summarize_error(error)}") from error
    if not isinstance(policy, Policy) or not isinstance(getattr(policy, "encoder", None), Encoder):
        raise UserError(
            f"make_policy of {config.algorithm} must return a volery.Policy whose encoder is a volery.Encoder."
        )


def _with_rewards_from_info(env_factory: EnvFactory, needs: Requirements) -> EnvFactory:
    """Makes the environment report the info keys that the algorithm uses as rewards."""
    reward_keys = tuple(name.removeprefix(INFO_PREFIX) for name in needs.window.extras if name.startswith(INFO_PREFIX))
    if reward_keys and env_factory.pixels.action_repeat > 1:
        raise UserError(
            f"{reward_keys[0]} is learned from info, but pixels.action_repeat keeps only the last step's info.\n"
            "Repeat actions and sum that reward inside the environment, and set --pixels.action-repeat 1."
        )
    return replace(
        env_factory, info_keys=tuple(dict.fromkeys(env_factory.info_keys + reward_keys)), reward_keys=reward_keys
    )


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


def _check_keys(config: Config, spec: Spec) -> None:
    keys_to_columns(dict.fromkeys(config.replay.deduplicate), spec.observation, "replay.deduplicate")
    if config.eval.images and not spec.images:
        raise UserError(f"eval.images is set, but the observations hold no image.\n{IMAGE_HELP}")
    keys_to_columns(dict.fromkeys(config.eval.images), spec.images, "eval.images")
    if config.pixels.translator and not translated_columns(config.pixels, spec):
        raise UserError(f"pixels.translator is set, but there is no colour or grey image to translate.\n{IMAGE_HELP}")
    if config.pixels.reverse_translator and not config.pixels.translator:
        raise UserError("pixels.reverse_translator is set, but there is no pixels.translator.")


def _check_colocation(config: Config) -> None:
    if config.actors.colocate and config.actors.count != 1:
        raise UserError(
            f"actors.count is {config.actors.count}, but a colocated run has one actor.\n"
            "Raise --actors.envs instead, or start a run with --actors.colocate false."
        )


def _check_agents(config: Config, agents: int | None) -> None:
    if agents and config.actors.colocate:
        raise UserError(f"{config.env} has several agents, so it cannot be colocated. Leave out actors.colocate.")
    if agents and config.may_have_interventions:
        raise UserError(f"{config.env} has several agents, so it takes neither --listen nor --intervention-key.")
    if agents and agents * config.actors.envs > MAX_ENVS:
        raise UserError(f"an actor can have {MAX_ENVS:,} agents in all its environments. Lower actors.envs.")


def _check_runtime(config: Config, env_factory: EnvFactory) -> None:
    if config.runtime == "ray":
        if own := [path for path in (config.algorithm, config.algo.network or "") if path.startswith("__main__:")]:
            raise UserError(
                f"{own[0]} is known only to this script or notebook, so Ray's processes could not make it.\n"
                'Put it in a module and name it as module:Name, or train in one process, with runtime="inline".'
            )
        require_sendable(config.env, env_factory)
    if config.address and config.runtime == "inline":
        raise UserError("--address names a Ray cluster, but the runtime is inline. Leave out one of the two.")


def experiment_warnings(experiment: Experiment) -> list[str]:
    return [*experiment.config.algo.warnings(), *_length_warnings(experiment), *_observation_warnings(experiment)]


def _length_warnings(experiment: Experiment) -> Iterator[str]:
    config, envs, regime = experiment.config, experiment.total_envs, experiment.regime
    if regime.collects_steps and envs and config.steps / envs < (experiment.time_limit or 100):
        yield (
            f"{config.steps:,} steps over {envs:,} environments is {config.steps // envs:,} "
            "each, which may be too few for episodes to finish. Use more steps, or fewer actors or envs."
        )
    if config.eval.every >= config.steps and (rules := config.stop.score_rules):
        yield f"stop.{rules[0]} cannot end this run, as no evaluation is due before its end. Lower eval.every."
    if regime.total_updates == 0:
        yield (
            f"the first update is due after {regime.first_update_step:,} steps, but --steps is {config.steps:,}: "
            "nothing will be learned."
        )


def _observation_warnings(experiment: Experiment) -> Iterator[str]:
    pixels, leaves = experiment.config.pixels, experiment.spec.observation
    declared = keys_to_columns(pixels.per_key, leaves, "pixels.per_key")
    has_critic_group = any(f"{name}/".startswith("obs/critic/") for name in leaves)
    if has_critic_group and getattr(experiment.config.algo, "privileged", None) == ():
        yield "the policy sees the observation's key critic too. To keep that from it, add --algo.privileged critic."
    for name, leaf in leaves.items():
        if not leaf.picture and name not in declared and sum(side >= _MIN_IMAGE_LIKE_SIDE for side in leaf.shape) >= 2:
            yield f"{name} is not taken as an image, and will be flattened. {IMAGE_HELP}"
        elif leaf.picture and leaf.shape[0] == 4 and leaf.picture.channels_last and not pixels.stack:
            yield f"the 4 channels of {name} are taken as a stack of frames. If not, set --pixels.stack."
