"""The settings that algorithms share."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from torch import nn

from volery.common.replay import SampleWindow
from volery.common.settings import Count, Positive, PositiveCount, PositiveFraction, UnitInterval
from volery.common.spec import Spec
from volery.learner.backend.backend import Backend, Schedule
from volery.learner.backend.optimizer import Optimizer
from volery.learner.losses.td import LossKind
from volery.learner.networks.encoders import EncoderConfig
from volery.learner.networks.q import QConfig
from volery.learner.networks.scaling import RewardScale

_DECAY_SHARES = {"linear": 1, "cooldown": 1 / 3}


class AlgorithmConfig(EncoderConfig):
    rare_settings: ClassVar[Collection[str]] = ()
    """Those that only `--help-all` shows."""
    fixed_settings: ClassVar[Mapping[str, Any]] = {}
    """Those that may have no other value, whatever a preset says."""
    policy_settings: ClassVar[Collection[str]] = EncoderConfig.model_fields.keys() - {
        "augment_targets",
        "augment_acting",
    }
    """Those that this class adds which shape the policy. `init_from` carries them over."""
    critic_settings: ClassVar[Collection[str]] = ()
    """The same for its other networks."""

    updates_per_step: Annotated[float, Field(ge=1e-9, le=1e6)] = 1.0
    """Updates for each env step after the warm-up, however many actors there are."""
    warmup_steps: Count = 1_000
    """Steps taken with random actions before the first update."""
    batch_size: Annotated[PositiveCount, Field(le=1 << 20)] = 256
    """Samples in each update. With images, 64 by default for sac, ddpg and td3."""
    discount: UnitInterval = 0.99
    """On each later step's reward."""
    n_step: Annotated[PositiveCount, Field(le=1_000)] = 1
    """Rewards summed before a value is bootstrapped."""
    clip_rewards: bool = False
    """Learn from rewards clipped to ±1. Replay and every report keep the raw ones."""
    prioritized: bool = False
    """Sample steps by the size of their last error."""
    priority_exponent: UnitInterval = 0.6
    """How strongly errors count in prioritised sampling (alpha)."""
    importance_exponent: UnitInterval = 0.4
    """How far its bias is corrected at first (beta). It rises to 1 by the last update."""
    new_priority: Positive | None = None
    """The priority of a step until it is first sampled. By default the highest so far."""
    demo_share: PositiveFraction | None = None
    """The share of every batch that is drawn from --demos. By default they count as steps in replay, never evicted."""
    learning_rate_schedule: Literal["constant", "linear", "cooldown"] = "constant"
    """linear takes every learning rate down to zero over the run, and cooldown over its last third."""

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        """Those that follow the environment's spaces."""
        return {}

    @classmethod
    def defaults_when_pretrained(cls, with_critics: bool) -> dict[str, Any]:
        """Those of a run that starts from another's policy."""
        return {}

    @classmethod
    def network_settings(cls, with_critics: bool) -> set[str]:
        """Of all its base classes. Every setting of the user's own network is one."""
        lists = ["policy_settings", "critic_settings"] if with_critics else ["policy_settings"]
        return {name for base in cls.__mro__ for each in lists for name in vars(base).get(each, ())}

    @property
    def depends_on_actor_count(self) -> bool:
        """Whether another number of actors would learn something else."""
        return False

    @property
    def samples_per_update(self) -> int:
        """The steps in the batch that one update is given."""
        return self.batch_size

    def scheduled(self, learning_rate: float) -> Schedule:
        if (span := _DECAY_SHARES.get(self.learning_rate_schedule)) is None:
            return lambda _: learning_rate
        return lambda progress: learning_rate * min(1, (1 - progress.share) / span)

    def warnings(self) -> list[str]:
        return []

    def window(self, spec: Spec, sequence: int = 0) -> SampleWindow:
        return SampleWindow(self.n_step, self.discount, spec.stack, sequence, self.clip_rewards)

    def env_steps(self, updates: int) -> float:
        """Where the run is when it has done these updates."""
        return self.warmup_steps + updates / self.updates_per_step


REPLAY_SETTINGS = (
    *("updates_per_step", "warmup_steps", "n_step", "demo_share"),
    *("prioritized", "priority_exponent", "importance_exponent", "new_priority"),
)
"""Those that mean something only to an algorithm that samples its own earlier steps."""


class OfflineConfig(AlgorithmConfig):
    """The base for algorithms that collect no steps, and learn only from --demos."""


class ValueLearningConfig(AlgorithmConfig):
    critic_settings: ClassVar[Collection[str]] = ("normalize_rewards",)

    normalize_rewards: bool = True
    """Learn from rewards divided by their running root mean square. Replay and every report keep the raw ones."""


class ActorCriticConfig(ValueLearningConfig):
    policy_learning_rate: Positive = 1e-3
    """Adam's, for the policy."""
    critic_learning_rate: Positive = 1e-3
    """Adam's, for the critics."""
    critic_loss: LossKind = "squared"
    """huber grows only linearly for errors beyond 1."""
    tau: Annotated[float, Field(gt=0, le=1)] = 0.005
    """The share of the way that target networks move each time."""
    critic_warmup_updates: Count = 0
    """The first updates, in which the critics learn and the policy does not. By default 1,000 if --init-from brings a
    policy without its critics."""

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        return {"batch_size": 64} if spec.images else {}

    @classmethod
    def defaults_when_pretrained(cls, with_critics: bool) -> dict[str, Any]:
        return {} if with_critics else {"critic_warmup_updates": 1_000}

    def policy_schedule(self) -> Schedule:
        """Of the policy's learning rate."""
        rate = self.scheduled(self.policy_learning_rate)
        return lambda progress: rate(progress) * (progress.updates >= self.critic_warmup_updates)


class QLearningConfig(QConfig, ValueLearningConfig):
    learning_rate: Positive = 5e-4
    """Adam's."""
    adam_epsilon: Positive = 1e-8
    """Added to the root of Adam's second moment."""
    max_gradient_norm: Positive = 10.0
    """A longer gradient is scaled down to this."""
    double: bool = True
    """Let the online network choose the next action, and the target network value it."""
    target_interval: PositiveCount = 100
    """Updates between copies of the network to the target network."""

    @classmethod
    def defaults_when_pretrained(cls, with_critics: bool) -> dict[str, Any]:
        return {"epsilon_start": cls.model_fields["epsilon_end"].default}

    @property
    def depends_on_actor_count(self) -> bool:
        return self.exploration == "ladder"

    def warnings(self) -> list[str]:
        if self.categorical and not self.clip_rewards and self.value_range == (-10, 10):
            return ["returns beyond ±10 cannot be told apart. If there are any, set algo.value_min and algo.value_max."]
        return []

    def reward_scale(self, *networks: nn.Module) -> RewardScale:
        """A categorical network needs none, as its range follows the returns."""
        return RewardScale(*networks, enabled=self.normalize_rewards and not self.categorical)

    def optimizer(self, backend: Backend, module: nn.Module, max_norm: float | None = None) -> Optimizer:
        return backend.optimizer(module, self.scheduled(self.learning_rate), self.adam_epsilon, max_norm)
