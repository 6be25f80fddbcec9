"""The algorithms, by name. Each is one file of update logic."""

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
ALGORITHMS |= {"ppo": "PPO", "reinforce": "REINFORCE", "gail": "GAIL", "airl": "AIRL", "sqil": "SQIL", "bc": "BC"}
"""Each module and its class. They are imported on demand, because torch is slow to import."""


def plain_name(name: str) -> str:
    """Ours in lower case and without hyphens. An import path stays as it is."""
    return name if ":" in name else name.lower().replace("-", "").replace("_", "")


def find_algorithm(name: str) -> "type[Algorithm]":
    if ":" in name:
        return _own_algorithm(name)
    if name not in ALGORITHMS:
        raise UserError(
            f"there is no algorithm {name}.{did_you_mean(name, ALGORITHMS)}\n"
            f"Choose {', '.join(ALGORITHMS)}, or your own as module:Class."
        )
    algorithm: type[Algorithm] = getattr(importlib.import_module(f"{__name__}.{name}"), ALGORITHMS[name])
    return algorithm


def config_type(algorithm: str, given: Mapping[str, Any]) -> "type[AlgorithmConfig]":
    """The algorithm's settings, together with those of the user's own network."""
    from volery.learner.networks.custom import network_config

    base, network = find_algorithm(algorithm).config_for(given), given.get("network")
    return joined(own, base, of_network=True) if isinstance(network, str) and (own := network_config(network)) else base


@functools.cache
def joined(own: "type[Settings]", base: "type[AlgorithmConfig]", of_network: bool = False) -> "type[AlgorithmConfig]":
    """Where both have a setting, `own` decides."""
    both: type[AlgorithmConfig] = type(own.__name__ + base.__name__, (own, base), {"__module__": __name__})
    both.__pydantic_fields__.update(base.model_fields | own.model_fields)  # as their decorators left them
    if of_network:
        both.policy_settings = tuple(own.model_fields)
    both.model_rebuild(force=True)
    return both


def _own_algorithm(path: str) -> "type[Algorithm]":
    from volery.learner.algorithm_config import AlgorithmConfig
    from volery.learner.algorithms.base import Algorithm

    found = import_object(path)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise UserError(f"{path} is not an algorithm. It must be a subclass of volery.Algorithm.")
    if missing := sorted(found.__abstractmethods__):
        raise UserError(f"{path} lacks {' and '.join(missing)}, which every algorithm has.")
    if not (isinstance(found.Config, type) and issubclass(found.Config, AlgorithmConfig)):
        raise UserError(f"the Config of {path} must be a subclass of volery.AlgorithmConfig.")
    return found
