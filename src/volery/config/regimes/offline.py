"""The regime that learns from logged data alone."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from volery.common.errors import UserError
from volery.common.metrics import Bottleneck
from volery.config.regimes.base import DEFAULT_MAX_LAG, Regime
from volery.config.schema import Config
from volery.learner.algorithm_config import OfflineConfig
from volery.learner.algorithms.base import Requirements


@dataclass(frozen=True)
class Offline(Regime):
    """No steps are collected. Every update learns from demonstrations, and all are due from the start."""

    updates: int

    unit = "updates"
    bottlenecks = dict.fromkeys(Regime.bottlenecks, Bottleneck("learner", "use a GPU or more --learner.threads"))

    @classmethod
    def from_config(cls, config: Config) -> Self | None:
        if not isinstance(config.algo, OfflineConfig):
            return None
        return cls(0, warmup_steps=0, updates_per_step=Fraction(1), max_lag=DEFAULT_MAX_LAG, updates=config.steps)

    def check(self, config: Config, needs: Requirements) -> None:
        if not config.demos:
            raise UserError(
                f"{config.algorithm} learns from logged data.\nGive it with --demos; `volery record` makes some."
            )
        if config.may_have_interventions:
            raise UserError(
                f"{config.algorithm} collects no steps, so it takes neither --listen nor --intervention-key.\n"
                "To go on online after learning from --demos, use iql, td3bc or sac with --algo.pretrain-updates N."
            )
        if config.algo.prioritized:
            raise UserError("--demos are sampled uniformly. Leave out algo.prioritized.")

    @property
    def pretrain_updates(self) -> int:
        return self.updates

    def updates_due(self, env_steps: int) -> int:
        return self.updates

    def has_learned(self, position: int, env_steps: int, updates: int) -> bool:
        return updates >= position

    def after_replay_loss(self, env_steps: int, updates: int, missing_steps: int) -> Self:
        return self
