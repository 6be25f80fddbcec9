"""Finding out about a run's environment by making it, and the defaults that follow for the colocated layout."""

from collections.abc import Callable
from contextvars import ContextVar

from volery.actors.env_factory import EnvInfo
from volery.actors.space_descriptions import spaces_from_json
from volery.actors.spaces import spec_from_spaces
from volery.common.errors import UserError
from volery.config.keys import FlatSettings
from volery.config.regimes import regime_for
from volery.config.schema import Config

_DEFAULT_TENSOR_ENVS = 8
_EPISODES_PER_EVALUATION, _ASSUMED_EPISODE_STEPS = 10, 1_000


def probe_here(config: Config) -> EnvInfo:
    if config.has_env:
        return config.env_factory.probe()
    if config.spaces is None:
        source = "the first client brings the spaces" if config.listen else "there is no environment"
        raise UserError(f"{source}, so they are not known here.\nGive --env or --spaces.")
    spaces = spaces_from_json(config.spaces)
    return EnvInfo(spec_from_spaces(*spaces, config.pixels), None, spaces)


PROBE: ContextVar[Callable[[Config], EnvInfo]] = ContextVar("probe", default=probe_here)
"""A command that goes on to step the environment replaces this, so that a tensor env is built only once."""


def may_colocate(config: Config) -> bool:
    """Whether the settings ask for the colocated layout, or leave it to the environment."""
    actors, given = config.actors, config.actors.model_fields_set
    if "colocate" in given:
        return actors.colocate
    if config.may_have_interventions:
        return False
    return regime_for(config).can_colocate and ("count" not in given or actors.count == 1)


def tensor_envs_wanted(config: Config) -> int:
    """The `num_envs` that a colocated tensor env is built with."""
    if "envs" in config.actors.model_fields_set:
        return config.actors.envs
    return config.env_factory.default_envs or _DEFAULT_TENSOR_ENVS


def colocated_settings(config: Config, env_info: EnvInfo, given: set[str]) -> tuple[FlatSettings, FlatSettings]:
    """Returns the defaults of the colocated layout, and the settings that the environment fixes, if it is used."""
    if not (config.actors.colocate or (env_info.is_tensor_env and may_colocate(config))):
        return {}, {}
    fixed: FlatSettings = {} if "actors.count" in given else {"actors.count": 1}
    if not env_info.is_tensor_env:
        return {}, fixed
    envs = env_info.fixed_envs or tensor_envs_wanted(config)
    if "actors.envs" in given and envs != config.actors.envs:
        raise UserError(
            f"actors.envs is {config.actors.envs:,}, but {config.env} has {envs:,} environments.\n"
            "Leave out actors.envs, or let the factory take its size from the parameter num_envs."
        )
    # An evaluation steps all of the simulator's envs, so it costs as much as an episode in each of them.
    every = _EPISODES_PER_EVALUATION * envs * (env_info.time_limit or _ASSUMED_EPISODE_STEPS)
    return {"actors.colocate": True, "eval.every": every}, fixed | {"actors.envs": envs}


def settings_without_env(config: Config, given: set[str]) -> FlatSettings:
    """What follows from having no environment, whatever a preset says."""
    settings = {"actors.count": 0, "pixels.action_repeat": 1} | ({} if config.eval.env else {"eval.every": 0})
    return {} if config.has_env else {key: value for key, value in settings.items() if key not in given}
