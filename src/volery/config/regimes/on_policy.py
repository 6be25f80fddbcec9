"""The regimes that learn from each step in one update, as part of a rollout."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, ClassVar, Self

from volery.common.errors import UserError
from volery.common.messages import Version, VersionRange
from volery.common.metrics import Bottleneck
from volery.common.replay import POSITION, STEP_NUMBER, STREAM, BatchSource, ConnectToShard
from volery.common.spec import Array, ArraySpec
from volery.config.regimes.base import Regime, SlowPart
from volery.config.schema import Config
from volery.learner.algorithms.base import Requirements
from volery.learner.on_policy import OnPolicyConfig
from volery.replay_server.samplers import RolloutSampler
from volery.replay_server.step_queue import QueueSampler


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
        self._check_sources(config, needs)
        if config.actors.free_running or config.actors.max_lag:
            raise UserError(
                f"{config.algorithm} acts only with its newest weights. "
                "Leave out actors.max_lag and actors.free_running, or use appo."
            )

    def _check_sources(self, config: Config, needs: Requirements) -> None:
        if config.demos and not needs.demonstrations:
            raise UserError(
                f"{config.algorithm} learns only from its own fresh steps.\n"
                "For --demos, use gail or airl with --algo.learner ppo."
            )
        if config.may_have_interventions:
            raise UserError(
                f"{config.algorithm} learns only from actions that its own policy chose, so it cannot take "
                f"{'outside clients' if config.listen else 'interventions'}.\n"
                "Use an off-policy algorithm, such as sac or dqn."
            )

    def default_capacity(self, fitting_steps: int) -> int:
        return min(fitting_steps, max(self._KEPT_ROLLOUTS * self.rollout_steps, 3 * self.min_shard_capacity))

    @property
    def min_shard_capacity(self) -> int:
        """Any one shard may get all the steps that wait to be learned from, and as many again while they wait."""
        return 2 * (self.max_lag + 1) * self.rollout_steps

    def actors_needed(self, step_seconds: float, update_seconds: float, envs_per_actor: int) -> int:
        """More actors always help, until each environment's part of a rollout gets too short."""
        wanted = math.ceil(self.rollout_steps * step_seconds / self._WANTED_ROLLOUT_SECONDS)
        return max(1, min(wanted, self.rollout_steps // (self._MIN_STEPS_PER_ENV * envs_per_actor)))

    def batch_source(
        self, replay: BatchSource, connect: ConnectToShard, updates: int, cursor: Array | None
    ) -> BatchSource:
        return RolloutSampler(connect, self.rollout_steps, updates)

    def required_weights(self, env_steps: int, published: Version | None, max_updates: int) -> VersionRange:
        """A restarted learner's weights may not act until it has repeated the updates since its checkpoint."""
        updates = self.updates_due(env_steps)
        return VersionRange(oldest=published, min_updates=updates, max_updates=updates)

    def after_replay_loss(self, env_steps: int, updates: int, missing_steps: int) -> Self:
        return self  # the learner skips a rollout that was lost

    def max_steps_between_checkpoints(self, capacity: int) -> float:
        """A restarted learner repeats the rollouts since its checkpoint, so replay must still hold them."""
        return capacity // 3

    def steps_allowed_after_checkpoint(self, updates: int, capacity: int) -> float:
        """A third of replay is left spare, as shards fill unevenly."""
        return (updates + max(1, 2 * capacity // 3 // self.rollout_steps)) * self.rollout_steps

    @property
    def max_measured_lag(self) -> int:
        """The learner may finish an update before it is heard that the rollout's last steps arrived."""
        return max(1, self.max_lag)


class Asynchronous(OnPolicy):
    """Each update learns from a rollout of the oldest steps that no update has had, while the actors go on.

    No step is learned from more than `max_lag` updates after the weights that took it. For as long as a step of the
    weights with v updates can still arrive, no more steps are allocated than the updates up to v + `max_lag` will
    take. The learner takes the steps of older weights first, so one of those updates has that step.
    """

    DEFAULT_LAG = 2
    _QUOTA_SHARE = Fraction(1, 3)

    takes_turns = can_colocate = False
    allocates_to_starting_actors = False  # a quota that is not used holds the other actors back
    stored_columns = dict.fromkeys([STREAM, POSITION, STEP_NUMBER], ArraySpec(dtype="int64"))
    bottlenecks: ClassVar[Mapping[SlowPart, Bottleneck]] = {
        **Regime.bottlenecks,
        "learner": Bottleneck("learner", "use a GPU, larger minibatches or fewer epochs"),
    }

    @classmethod
    def from_config(cls, config: Config) -> Self | None:
        if not (isinstance(config.algo, OnPolicyConfig) and config.algo.corrects_policy_lag):
            return None
        max_lag = cls.DEFAULT_LAG if config.actors.max_lag is None else config.actors.max_lag
        return cls(config.steps, 0, Fraction(1, config.algo.round_steps), max_lag)

    def check(self, config: Config, needs: Requirements) -> None:
        self._check_sources(config, needs)
        if config.actors.free_running:
            raise UserError(
                f"{config.algorithm} learns from every step, within a bound on the policy lag.\n"
                "Leave out actors.free_running, and raise actors.max_lag if the actors wait."
            )
        if config.actors.colocate:
            raise UserError(
                f"a colocated actor takes turns with the learner, so {config.algorithm} would gain nothing.\n"
                "Use ppo, or leave out actors.colocate."
            )

    def batch_source(
        self, replay: BatchSource, connect: ConnectToShard, updates: int, cursor: Array | None
    ) -> BatchSource:
        return QueueSampler(connect, self.rollout_steps, updates, cursor)

    def steps_allowed_before_storing(self, acting_updates: int) -> int:
        return self.steps_allowed(acting_updates)

    def required_weights(self, env_steps: int, published: Version | None, max_updates: int) -> VersionRange:
        """The quotas were allocated for the weights that a restarted learner has yet to catch up with."""
        return VersionRange(oldest=published, min_updates=max_updates)

    @property
    def publish_every(self) -> int:
        return 1

    @property
    def slack_steps(self) -> int:
        """Only a part of what the lag allows is held as quotas, or a slow actor's would leave the others too little."""
        return math.ceil(self._QUOTA_SHARE * super().slack_steps)
