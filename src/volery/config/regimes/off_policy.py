"""The regimes that sample their own earlier steps from replay."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

from volery.common.errors import UserError
from volery.common.messages import Version, VersionRange
from volery.config.regimes.base import DEFAULT_MAX_LAG, Regime
from volery.config.schema import Config
from volery.learner.algorithms.base import Requirements


class FixedRatio(Regime):
    """Off-policy, with `algo.updates_per_step` updates for each step. Whichever side is ahead waits."""

    @classmethod
    def from_config(cls, config: Config) -> Self | None:
        actors, ratio = config.actors, Fraction(str(config.algo.updates_per_step))  # so that 0.1 is exactly a tenth
        default_lag = max(DEFAULT_MAX_LAG, math.ceil(2 * ratio * actors.count * actors.envs))
        max_lag = default_lag if actors.max_lag is None else actors.max_lag
        return cls(config.steps, config.algo.warmup_steps, ratio, max_lag)


class FreeRunning(FixedRatio):
    """Actors never wait for the learner, which does as many of the due updates as it can."""

    can_colocate = False

    @classmethod
    def from_config(cls, config: Config) -> Self | None:
        return super().from_config(config) if config.actors.free_running else None

    def check(self, config: Config, needs: Requirements) -> None:
        if config.actors.colocate:
            raise UserError(
                "a colocated actor takes turns with the learner. Leave out actors.free_running or actors.colocate."
            )

    def steps_allowed(self, published_updates: int | None) -> int:
        return self.total_steps

    def required_weights(self, env_steps: int, published: Version | None, max_updates: int) -> VersionRange:
        return VersionRange(oldest=(1, 0))  # any learner's, as incarnations start at 1

    def is_complete(self, env_steps: int, updates: int) -> bool:
        return env_steps >= self.total_steps

    def has_learned(self, position: int, env_steps: int, updates: int) -> bool:
        return env_steps >= position

    @property
    def slack_steps(self) -> int:
        return self.total_steps


@dataclass(frozen=True)
class OfflineThenOnline(FixedRatio):
    """First `algo.pretrain_updates` updates on demonstrations, for which the actors wait, and then a fixed ratio."""

    offline_updates: int = 0
    has_random_warmup = False

    @classmethod
    def from_config(cls, config: Config) -> Self | None:
        online, updates = super().from_config(config), config.algo.pretrain_updates
        return replace(online, offline_updates=updates) if online and updates else None

    def check(self, config: Config, needs: Requirements) -> None:
        if not config.demos:
            raise UserError("algo.pretrain_updates is set, but there are no --demos to pretrain on.")
        if needs.demonstrations:
            raise UserError(
                f"{config.algorithm} needs its own steps in every update, so it cannot pretrain.\n"
                "Train bc first, and give that run with --init-from."
            )
        if config.actors.free_running:
            raise UserError("actors wait for the pretraining. Leave out actors.free_running or algo.pretrain_updates.")

    @property
    def pretrain_updates(self) -> int:
        return self.offline_updates

    def updates_due(self, env_steps: int) -> int:
        return self.offline_updates + super().updates_due(env_steps)

    def steps_allowed(self, published_updates: int | None) -> int:
        if published_updates is None or published_updates < self.offline_updates:
            return 0
        return super().steps_allowed(published_updates - self.offline_updates)

    def required_weights(self, env_steps: int, published: Version | None, max_updates: int) -> VersionRange:
        return VersionRange(oldest=published and (published[0], max(published[1], self.offline_updates)))

    def after_replay_loss(self, env_steps: int, updates: int, missing_steps: int) -> Self:
        return super().after_replay_loss(env_steps, max(0, updates - self.offline_updates), missing_steps)

    def latest_evaluation_due(self, position: int, every: int) -> int:
        """The pretrained policy is evaluated too, during the warm-up."""
        return super().latest_evaluation_due(position, every) or min(position, 1)
