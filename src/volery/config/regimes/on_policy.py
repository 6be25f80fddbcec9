"""The regimes that learn from each step in one update, as part of a rollout."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, ClassVar, Self

from volery.common.errors import UserError
from volery.common.messages import Version, VersionRange
from volery.common.metrics import Bottleneck
from volery.common.replay import POSITION, STREAM, BatchSource, ConnectToShard
from volery.common.spec import ArraySpec
from volery.config.regimes.base import Regime, SlowPart
from volery.config.schema import Config
from volery.learner.algorithms.base import Requirements
from volery.learner.on_policy import OnPolicyConfig
from volery.replay_server.samplers import RolloutSampler


class OnPolicy(Regime):
    """Each update learns from one rollout: all the steps that the previous update's weights took, and no others."""

    _KEPT_ROLLOUTS = 64
    _WANTED_ROLLOUT_SECONDS, _MIN_STEPS_PER_ENV = 0.1, 32
    _TURNS = Bottleneck("learner", "it and the actors take turns: use a GPU, larger minibatches or fewer epochs")

    takes_turns = True
    # Several envs for each actor, as a policy call costs more than most env steps, and the learner is waiting.
    default_settings: ClassVar[Mapping[str, Any]] = {"actors.envs": 8}
    stored_columns = dict.fromkeys([STREAM, POSITION], ArraySpec(dtype="int64"))
    batch_columns: ClassVar[Mapping[str, ArraySpec]] = {"continues": ArraySpec(dtype="bool")}
    max_batches_per_fetch = 1
    bottlenecks: ClassVar[Mapping[SlowPart, Bottleneck]] = {**Regime.bottlenecks, "learner": _TURNS, "max_lag": _TURNS}

    @classmethod
    def from_config(cls, config: Config) -> Self | None:
        if not isinstance(config.algo, OnPolicyConfig):
            return None
        return cls(config.steps, warmup_steps=0, updates_per_step=Fraction(1, config.algo.round_steps), max_lag=0)

    @property
    def rollout_steps(self) -> int:
        return int(1 / self.updates_per_step)

    def check(self, config: Config, needs: Requirements) -> None:
        if config.demos and not needs.demonstrations:
            raise UserError(
                f"{config.algorithm} learns only from its own fresh steps.\n"
                "For --demos, use gail or airl with --algo.learner ppo."
            )
        if config.may_have_interventions:
            raise UserError(
                f"{config.algorithm} learns only from actions that its newest weights chose, so it cannot take "
                f"{'outside clients' if config.listen else 'interventions'}.\n"
                "Use an off-policy algorithm, such as sac or dqn."
            )
        if config.actors.free_running or config.actors.max_lag:
            raise UserError(
                f"{config.algorithm} acts only with its newest weights. "
                "Leave out actors.max_lag and actors.free_running."
            )

    def default_capacity(self, fitting_steps: int) -> int:
        return min(fitting_steps, self._KEPT_ROLLOUTS * self.rollout_steps)

    @property
    def min_shard_capacity(self) -> int:
        return 2 * self.rollout_steps  # any one shard may get a whole rollout

    def actors_needed(self, step_seconds: float, update_seconds: float, envs_per_actor: int) -> int:
        """More actors always help, until each environment's part of a rollout gets too short."""
        wanted = math.ceil(self.rollout_steps * step_seconds / self._WANTED_ROLLOUT_SECONDS)
        return max(1, min(wanted, self.rollout_steps // (self._MIN_STEPS_PER_ENV * envs_per_actor)))

    def batch_source(self, replay: BatchSource, connect: ConnectToShard, updates: int) -> BatchSource:
        return RolloutSampler(connect, self.rollout_steps, updates)

    def required_weights(self, env_steps: int, published: Version | None) -> VersionRange:
        """A restarted learner's weights may not act until it has repeated the updates since its checkpoint."""
        updates = self.updates_due(env_steps)
        return VersionRange(oldest=published, min_updates=updates, max_updates=updates)

    def after_replay_loss(self, env_steps: int, updates: int, missing_steps: int) -> Self:
        return self  # the learner skips a rollout that was lost

    def max_steps_between_checkpoints(self, capacity: int) -> float:
        """A restarted learner repeats the rollouts since its checkpoint, so replay must still hold them."""
        return capacity // 3

    @property
    def max_measured_lag(self) -> int:
        return 1  # the learner may finish an update before it is heard that the rollout's last steps arrived
