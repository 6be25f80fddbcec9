"""The registry of built-in algorithms, and loading the user's own. Each algorithm is one file of update logic."""

import functools
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from volery.common.errors import UserError, did_you_mean
from volery.common.user_code import import_object

if TYPE_CHECKING:
    from volery.common.settings import Settings
    from volery.learner.algorithm_config import AlgorithmConfig
    from volery.learner.algorithms.base import Algorithm

ALGORITHMS = {"sac": "SAC", "ddpg": "DDPG", "td3": "TD3", "drqv2": "DrQv2", "dqn": "DQN", "spr": "SPR"}
ALGORITHMS |= {"ppo": "PPO", "appo": "APPO", "reinforce": "REINFORCE"}
ALGORITHMS |= {"gail": "GAIL", "airl": "AIRL", "sqil": "SQIL", "bc": "BC"}
ALGORITHMS |= {"iql": "IQL", "td3bc": "TD3BC", "paint": "volery.painting.algorithm:Paint"}
"""Maps each name to its class, which is in the module of that name unless another is given. They are imported on
demand, because torch is slow to import."""


def normalize_algorithm_name(name: str) -> str:
    """Returns a built-in algorithm's name in lower case, without hyphens or underscores. An import path is
    unchanged."""
    return name if ":" in name else name.lower().replace("-", "").replace("_", "")


def find_algorithm(name: str) -> "type[Algorithm]":
    if ":" in name:
        return _import_algorithm(name)
    if name == "impala":
        raise UserError("IMPALA is a preset of appo. Give: appo --preset impala")
    if name not in ALGORITHMS:
        raise UserError(
            f"there is no algorithm {name}.{did_you_mean(name, ALGORITHMS)}\n"
            f"Choose {', '.join(ALGORITHMS)}, or your own as module:Class."
        )
    module, _, class_name = ALGORITHMS[name].rpartition(":")
    algorithm: type[Algorithm] = getattr(importlib.import_module(module or f"{__name__}.{name}"), class_name)
    return algorithm


def config_type(algorithm: str, given: Mapping[str, Any]) -> "type[AlgorithmConfig]":
    """Returns the class of the algorithm's settings, combined with those of the user's own network if there is one."""
    from volery.learner.networks.custom import network_config

    base, network = find_algorithm(algorithm).config_for(given), given.get("network")
    if isinstance(network, str) and (extra := network_config(network)):
        return combine_configs(extra, base, is_network=True)
    return base


@functools.cache
def combine_configs(
    extra: "type[Settings]", base: "type[AlgorithmConfig]", is_network: bool = False
) -> "type[AlgorithmConfig]":
    """Returns a class with the settings of both. Where both have a setting, `extra` wins."""
    combined: type[AlgorithmConfig] = type(extra.__name__ + base.__name__, (extra, base), {"__module__": __name__})
    combined.__pydantic_fields__.update(base.model_fields | extra.model_fields)  # keeps their decorators' changes
    if is_network:
        combined.policy_settings = tuple(extra.model_fields)
    combined.model_rebuild(force=True)
    return combined


def _import_algorithm(path: str) -> "type[Algorithm]":
    from volery.learner.algorithm_config import AlgorithmConfig
    from volery.learner.algorithms.base import Algorithm

    cls = import_object(path)
    if not (isinstance(cls, type) and issubclass(cls, Algorithm)):
        raise UserError(f"{path} is not an algorithm. It must be a subclass of volery.Algorithm.")
    if missing := sorted(cls.__abstractmethods__):
        raise UserError(f"{path} lacks {' and '.join(missing)}, which every algorithm must define.")
    if not (isinstance(cls.Config, type) and issubclass(cls.Config, AlgorithmConfig)):
        raise UserError(f"the Config of {path} must be a subclass of volery.AlgorithmConfig.")
    return cls
