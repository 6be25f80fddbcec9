"""The algorithms, by name. Each is one file of update logic."""

import importlib
from typing import TYPE_CHECKING

from volery.common.errors import UserError, nearest

if TYPE_CHECKING:
    from volery.learner.algorithms.base import Algorithm

ALGORITHMS = {"sac": "SAC", "ddpg": "DDPG", "td3": "TD3", "drqv2": "DrQv2", "dqn": "DQN", "spr": "SPR"}
"""Each module and its class. They are imported on demand, because torch is slow to import."""


def find_algorithm(name: str) -> "type[Algorithm]":
    if name not in ALGORITHMS:
        raise UserError(f"there is no algorithm {name}.{nearest(name, ALGORITHMS)}\nChoose {', '.join(ALGORITHMS)}.")
    algorithm: type[Algorithm] = getattr(importlib.import_module(f"{__name__}.{name}"), ALGORITHMS[name])
    return algorithm
