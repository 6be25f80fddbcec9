"""Regimes: the ways in which collecting steps and learning from them keep pace with each other.

A run has one regime, chosen from its config by `regime_for`. Other code asks it questions, and never which one it is.
To add a regime, subclass `Regime` and list the class in `REGIMES`.

The arithmetic is in fractions, so that the ratio of updates to steps is exact.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar, Literal, Self

from volery.common.errors import UserError
from volery.common.messages import Version, VersionRange
from volery.common.metrics import Bottleneck, ProgressUnit, position_in
from volery.common.replay import POSITION, STREAM, BatchSource, ConnectToShard
from volery.common.spec import ArraySpec
from volery.config.schema import Config
from volery.learner.algorithm_config import OfflineConfig
from volery.learner.algorithms.base import Requirements
from volery.learner.on_policy import OnPolicyConfig
from volery.replay_server.samplers import RolloutSampler

DEFAULT_MAX_LAG = 256
SlowPart = Literal["learner", "replay", "actors", "max_lag"]
"""What the measured waiting times point to. With max_lag, the actors and the learner each wait for the other."""


@dataclass(frozen=True)
class Regime(ABC):
    """The answers given here are those of an off-policy run at a fixed ratio. A subclass overrides what differs."""

    total_steps: int
    warmup_steps: int
    """Steps that earn no updates: the setting, plus the steps that went into refilling lost replay."""
    updates_per_step: Fraction
    max_lag: int
    """How many updates out of date an actor's weights may be."""

    unit: ClassVar[ProgressUnit] = "steps"
    """What --steps counts."""
    takes_turns: ClassVar[bool] = False
    """Whether the learner is idle while the actors collect, and the actors while it learns."""
    can_colocate: ClassVar[bool] = True
    """Whether its actor may wait for the learner, as it must in the learner's process."""
    has_random_warmup: ClassVar[bool] = True
    """Whether the warm-up's actions are random, unless the run starts from another's policy."""
    default_settings: ClassVar[Mapping[str, Any]] = {}
    """By dotted key."""
    stored_columns: ClassVar[Mapping[str, ArraySpec]] = {}
    """The columns that its batch source needs actors to add to each step."""
    batch_columns: ClassVar[Mapping[str, ArraySpec]] = {}
    """The columns that its batch source adds to each batch."""
    max_batches_per_fetch: ClassVar[int] = 64
    bottlenecks: ClassVar[Mapping[SlowPart, Bottleneck]] = {
        "learner": Bottleneck("learner", "use a GPU or more --learner.threads, or lower --algo.updates-per-step"),
        "replay": Bottleneck("replay", "raise --replay.shards, or put the run folder on a faster disk"),
        "actors": Bottleneck("actors", "add actors with volery scale or --actors.count, or raise --actors.envs"),
        "max_lag": Bottleneck("actors", "they and the learner take turns: raise --actors.max-lag"),
    }
    """What to tell the user, naming only settings that such a run has."""

    @classmethod
    @abstractmethod
    def from_config(cls, config: Config) -> Self | None:
        """None if the config does not ask for this regime."""

    # Before the run starts.

    def check(self, config: Config, needs: Requirements) -> None:  # noqa: B027 (most regimes refuse nothing)
        """Raises UserError for settings that cannot work in this regime."""

    def default_capacity(self, fitting_steps: int) -> int:
        """The default of replay.capacity, given the steps that fit in the default amount of memory."""
        return fitting_steps

    @property
    def min_shard_capacity(self) -> int:
        return 0

    @property
    def rollout_steps(self) -> int:
        """The size of a rollout, whose steps are learned from once. 0 if steps are sampled from replay."""
        return 0

    def actors_needed(self, step_seconds: float, update_seconds: float, envs_per_actor: int) -> int:
        """How many actors keep the learner busy, if each has a core."""
        steps_per_second = 1 / (float(self.updates_per_step) * update_seconds)
        return math.ceil(steps_per_second * step_seconds)

    def batch_source(self, replay: BatchSource, connect: ConnectToShard, updates: int) -> BatchSource:
        """The source of the run's own steps, for a learner that has already done `updates`."""
        return replay

    # While it runs.

    def updates_due(self, env_steps: int) -> int:
        """Outside clients never wait, so they may deliver more than `total_steps`. Those steps earn no updates."""
        return max(0, math.floor(self.updates_per_step * (min(env_steps, self.total_steps) - self.warmup_steps)))

    def steps_allowed(self, published_updates: int | None) -> int:
        """The last step that the published weights may take: before it, at most `max_lag` more updates are due.

        Once the learner has published every update that is due, this allows one more step, so the two never deadlock.
        """
        if published_updates is None:  # there is no learner at the moment
            return min(self.total_steps, self.warmup_steps)
        ahead = math.ceil((published_updates + self.max_lag + 1) / self.updates_per_step)
        return min(self.total_steps, self.warmup_steps + ahead)

    def required_weights(self, env_steps: int, published: Version | None) -> VersionRange:
        """The weights with which actors may take the next steps."""
        return VersionRange(oldest=published)

    def is_complete(self, env_steps: int, updates: int) -> bool:
        return env_steps >= self.total_steps and updates >= self.total_updates

    def has_learned(self, position: int, env_steps: int, updates: int) -> bool:
        """Whether the run has reached this position, in the unit of --steps, and made the updates for it."""
        return env_steps >= position and updates >= self.updates_due(position)

    def after_replay_loss(self, env_steps: int, updates: int, missing_steps: int) -> Self:
        """No further update is due until `missing_steps` more steps are stored."""
        paid_for = math.floor(updates / self.updates_per_step)
        return replace(self, warmup_steps=max(self.warmup_steps, env_steps + missing_steps - paid_for))

    def max_steps_between_checkpoints(self, capacity: int) -> float:
        return math.inf

    def latest_evaluation_due(self, position: int, every: int) -> int:
        return position - position % every

    @property
    def pretrain_updates(self) -> int:
        """How many of the first updates learn from demonstrations alone."""
        return 0

    @property
    def slack_steps(self) -> int:
        """How far the actors may run ahead of the learner."""
        return math.ceil((self.max_lag + 1) / self.updates_per_step)

    @property
    def max_measured_lag(self) -> int:
        """The highest weight lag that the metrics of a healthy run show."""
        return self.max_lag

    # These follow from the answers above.

    @property
    def total_updates(self) -> int:
        return self.updates_due(self.total_steps)

    @property
    def collects_steps(self) -> bool:
        return self.total_steps > 0

    @property
    def first_update_step(self) -> int:
        return self.warmup_steps + math.ceil(1 / self.updates_per_step)

    def position(self, env_steps: int, updates: int) -> int:
        return position_in(self.unit, env_steps, updates)

    def with_warmup(self, warmup_steps: int) -> Self:
        return replace(self, warmup_steps=warmup_steps)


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

    def required_weights(self, env_steps: int, published: Version | None) -> VersionRange:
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

    def required_weights(self, env_steps: int, published: Version | None) -> VersionRange:
        return VersionRange(oldest=published and (published[0], max(published[1], self.offline_updates)))

    def after_replay_loss(self, env_steps: int, updates: int, missing_steps: int) -> Self:
        return super().after_replay_loss(env_steps, max(0, updates - self.offline_updates), missing_steps)

    def latest_evaluation_due(self, position: int, every: int) -> int:
        """The pretrained policy is evaluated too, during the warm-up."""
        return super().latest_evaluation_due(position, every) or min(position, 1)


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


REGIMES: list[type[Regime]] = [OnPolicy, OfflineThenOnline, Offline, FreeRunning, FixedRatio]
"""A run gets the first that its config asks for."""


def regime_for(config: Config) -> Regime:
    return next(regime for kind in REGIMES if (regime := kind.from_config(config)))
