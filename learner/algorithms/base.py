"""What every algorithm is, and the settings that they share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from torch import nn

from volery.common.metric import Metric
from volery.common.replay import POSITION, STREAM, Window
from volery.common.settings import Count, DemoShare, Positive, PositiveCount, Share
from volery.common.spec import Field as Column
from volery.common.spec import Spec
from volery.learner.backend.backend import Backend, Schedule
from volery.learner.backend.optimizer import Optimizer
from volery.learner.batch import Batch, Step
from volery.learner.losses.values import LossKind
from volery.learner.networks.encoders import EncoderConfig
from volery.learner.networks.policy import Policy
from volery.learner.networks.q import QConfig


class AlgorithmConfig(EncoderConfig):
    rare_settings: ClassVar[Collection[str]] = ()
    """Those that only `--help-all` shows."""

    updates_per_step: Annotated[float, Field(ge=1e-9, le=1e6)] = 1.0
    """Updates for each env step after the warm-up, however many actors there are."""
    warmup_steps: Count = 1_000
    """Steps taken with random actions before the first update."""
    batch_size: Annotated[PositiveCount, Field(le=1 << 20)] = 256
    """Samples in each update. With images, 64 by default for sac, ddpg and td3."""
    discount: Share = 0.99
    """On each later step's reward."""
    n_step: Annotated[PositiveCount, Field(le=1_000)] = 1
    """Rewards summed before a value is bootstrapped."""
    clip_rewards: bool = False
    """Learn from rewards clipped to ±1. Replay and every report keep the raw ones."""
    prioritized: bool = False
    """Sample steps by the size of their last error."""
    priority_exponent: Share = 0.6
    """How strongly errors count in prioritised sampling (alpha)."""
    importance_exponent: Share = 0.4
    """How far its bias is corrected at first (beta). It rises to 1 by the last update."""
    new_priority: Positive | None = None
    """The priority of a step until it is first sampled. By default the highest so far."""
    demo_share: DemoShare | None = None
    """The share of every batch that is drawn from --demos. By default they count as steps in replay, never evicted."""
    learning_rate_schedule: Literal["constant", "linear"] = "constant"
    """linear takes every learning rate down to zero over the run."""

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        """Those that follow the environment's spaces."""
        return {}

    def scheduled(self, learning_rate: float) -> Schedule:
        decay = float(self.learning_rate_schedule == "linear")
        return lambda progress: learning_rate * (1 - decay * progress.share)

    def warnings(self) -> list[str]:
        return []

    def window(self, spec: Spec, sequence: int = 0) -> Window:
        return Window(self.n_step, self.discount, spec.stack, sequence, self.clip_rewards)

    def env_steps(self, updates: int) -> float:
        """Where the run is when it has done these updates."""
        return self.warmup_steps + updates / self.updates_per_step


class ActorCriticConfig(AlgorithmConfig):
    policy_learning_rate: Positive = 1e-3
    """Adam's, for the policy."""
    critic_learning_rate: Positive = 1e-3
    """Adam's, for the critics."""
    critic_loss: LossKind = "squared"
    """huber grows only linearly for errors beyond 1."""
    tau: Annotated[float, Field(gt=0, le=1)] = 0.005
    """The share of the way that target networks move each time."""

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        return {"batch_size": 64} if spec.images else {}


class QLearningConfig(QConfig, AlgorithmConfig):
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

    def warnings(self) -> list[str]:
        if self.categorical and not self.clip_rewards and (self.value_min, self.value_max) == (-10, 10):
            return ["returns beyond ±10 cannot be told apart. If there are any, set algo.value_min and algo.value_max."]
        return []

    def optimizer(self, backend: Backend, module: nn.Module, max_norm: float | None = None) -> Optimizer:
        return backend.optimizer(module, self.scheduled(self.learning_rate), self.adam_epsilon, max_norm)


_Q_VALUE = Metric("q_value", "reward", "The mean predicted value in the latest batch", "train/q_value")
POLICY_LOSS = Metric("policy_loss", "", "The policy's loss on the latest batch", "train/actor_loss")
VALUE_LOSS = Metric("value_loss", "", "The state value's loss on the latest batch", "train/value_loss")
ENTROPY = Metric("entropy", "nats", "The policy's entropy on the latest batch", "train/entropy")
Q_METRICS = (Metric("q_loss", "", "The Q-network's loss on the latest batch", "train/loss"), _Q_VALUE)
ACTOR_CRITIC_METRICS = (
    Metric("critic_loss", "", "The critics' loss on the latest batch", "train/critic_loss"),
    POLICY_LOSS,
    _Q_VALUE,
)


@dataclass(frozen=True)
class Needs:
    """All that the rest of Volery knows of an algorithm, beside its `AlgorithmConfig`."""

    window: Window
    period: int = 1
    """The updates within which `plan` has yielded each of its steps. Any other is not captured."""
    round_steps: int | None = None
    """In place of samples, each update gets this many fresh steps, in order, with the column `continues`."""
    demonstrations: Literal["among", "beside", "alone"] | None = None
    """How they reach its batches, if it cannot do without them. With alone, the run takes no steps."""

    @property
    def stored(self) -> Window:
        """The window, with the columns that put a round in order."""
        order = dict.fromkeys([STREAM, POSITION], Column(dtype="int64")) if self.round_steps else {}
        return replace(self.window, extras={**self.window.extras, **order})


class Algorithm(nn.Module, ABC):
    """Everything that an update changes is in the state dict, so checkpoints need no help from subclasses."""

    Config: ClassVar[type[AlgorithmConfig]] = AlgorithmConfig
    metrics: ClassVar[tuple[Metric, ...]] = ()
    policy: Policy

    @abstractmethod
    def __init__(self, config: Any, spec: Spec, backend: Backend) -> None:
        super().__init__()

    @classmethod
    def config_for(cls, given: Mapping[str, Any]) -> type[AlgorithmConfig]:
        """The class of its settings, which may depend on some that are given."""
        return cls.Config

    @staticmethod
    def needs(config: Any, spec: Spec) -> Needs:
        """Raises UnfitSpace, as `make_policy` may."""
        return Needs(config.window(spec))

    @staticmethod
    @abstractmethod
    def make_policy(config: Any, spec: Spec) -> Policy: ...

    def augmented(self, batch: Batch) -> Batch:
        """What the steps are given. This runs outside any graph, so it may use operations that cannot be captured."""
        augment = self.policy.encoder.augment
        if not augment.shapes:
            return batch
        return Batch(batch.columns | augment(batch.obs)).with_trees(next=augment.for_target(batch.next_obs))

    @abstractmethod
    def plan(self, updates: int) -> Iterator[Step]:
        """The steps of the next update, after `updates` earlier ones. Any branching belongs here, not in a step."""
