"""The questions that a regime answers. The arithmetic is in fractions, so the ratio of updates to steps is exact."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar, Literal, Self

from volery.common.messages import Version, VersionRange
from volery.common.metrics import Bottleneck, ProgressUnit, position_in
from volery.common.replay import BatchSource, ConnectToShard
from volery.common.spec import Array, ArraySpec
from volery.config.schema import Config
from volery.learner.algorithms.base import Requirements

DEFAULT_MAX_LAG = 256
_PUBLICATIONS_PER_LAG = 2  # so that actors collect more steps before the learner runs out of updates to do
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
    allocates_to_starting_actors: ClassVar[bool] = True
    """Whether an actor gets a step quota while it is still making its environments."""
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
        "replay": Bottleneck("replay", "raise --replay.shards, or put the run on a faster disk or a nearer bucket"),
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

    @property
    def samples_replay(self) -> bool:
        return self.collects_steps and not self.rollout_steps

    def actors_needed(self, step_seconds: float, update_seconds: float, envs_per_actor: int) -> int:
        """How many actors keep the learner busy, if each has a core."""
        steps_per_second = 1 / (float(self.updates_per_step) * update_seconds)
        return math.ceil(steps_per_second * step_seconds)

    def batch_source(
        self, replay: BatchSource, connect: ConnectToShard, updates: int, cursor: Array | None
    ) -> BatchSource:
        """The source of the run's own steps, for a learner that has done `updates`, and checkpointed `cursor`."""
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

    def steps_allowed_before_storing(self, acting_updates: int) -> int:
        """The last step to allocate while a step of the weights with this many updates may still be on its way."""
        return self.total_steps

    def required_weights(self, env_steps: int, published: Version | None, max_updates: int) -> VersionRange:
        """The weights with which actors may take the next steps. A restarted learner may be short of `max_updates`."""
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

    def steps_allowed_after_checkpoint(self, updates: int, capacity: int) -> float:
        """The last step that may be taken while the newest checkpoint has these updates."""
        return math.inf

    def latest_evaluation_due(self, position: int, every: int) -> int:
        return position - position % every

    @property
    def pretrain_updates(self) -> int:
        """How many of the first updates learn from demonstrations alone."""
        return 0

    @property
    def publish_every(self) -> int:
        """The updates between two publications of the weights."""
        return max(1, self.max_lag // _PUBLICATIONS_PER_LAG)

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
