"""Regimes: the ways in which collecting steps and learning from them keep pace with each other.

A run has one regime, chosen from its config by `regime_for`. Other code asks it questions, and never which one it is.
To add a regime, subclass `Regime` and list the class in `REGIMES`.
"""

from volery.config.regimes.base import Regime
from volery.config.regimes.off_policy import FixedRatio, FreeRunning, OfflineThenOnline
from volery.config.regimes.offline import Offline
from volery.config.regimes.on_policy import Asynchronous, OnPolicy
from volery.config.schema import Config

__all__ = ["REGIMES", "Regime", "regime_for"]

REGIMES: list[type[Regime]] = [Asynchronous, OnPolicy, OfflineThenOnline, Offline, FreeRunning, FixedRatio]
"""A run gets the first that its config asks for."""


def regime_for(config: Config) -> Regime:
    return next(regime for kind in REGIMES if (regime := kind.from_config(config)))
