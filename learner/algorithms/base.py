"""What every algorithm is, and the settings that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from torch import nn

from volery.common.metric import Metric
from volery.common.replay import Window
from volery.common.settings import Count, Positive, PositiveCount, Settings, Share
from volery.common.spec import Spec
from volery.learner.backend.backend import Backend, Schedule
from volery.learner.batch import Step
from volery.learner.losses.values import LossKind
from volery.learner.networks.policy import Policy


class AlgorithmConfig(Settings):
    updates_per_step: Annotated[float, Field(ge=1e-9, le=1e6)] = 1.0
    """Updates for each env step after the warm-up, however many actors there are."""
    warmup_steps: Count = 1_000
    """Steps taken with random actions before the first update."""
    batch_size: Annotated[PositiveCount, Field(le=1 << 20)] = 256
    """Samples in each update."""
    discount: Share = 0.99
    """On each later step's reward."""
    n_step: Annotated[PositiveCount, Field(le=1_000)] = 1
    """Rewards summed before a value is bootstrapped."""
    prioritized: bool = False
    """Sample steps by the size of their last error."""
    priority_exponent: Share = 0.6
    """How strongly errors count in prioritised sampling (alpha)."""
    importance_exponent: Share = 0.4
    """How far its bias is corrected at first (beta). It rises to 1 by the last update."""
    learning_rate_schedule: Literal["constant", "linear"] = "constant"
    """linear takes every learning rate down to zero over the run."""

    def scheduled(self, learning_rate: float) -> Schedule:
        decay = float(self.learning_rate_schedule == "linear")
        return lambda progress: learning_rate * (1 - decay * progress)


class ActorCriticConfig(AlgorithmConfig):
    policy_learning_rate: Positive = 1e-3
    """Adam's, for the policy."""
    critic_learning_rate: Positive = 1e-3
    """Adam's, for the critics."""
    critic_loss: LossKind = "squared"
    """huber grows only linearly for errors beyond 1."""
    tau: Annotated[float, Field(gt=0, le=1)] = 0.005
    """The share of the way that target networks move each time."""


ACTOR_CRITIC_METRICS = (
    Metric("critic_loss", "", "The critics' loss on the latest batch", "train/critic_loss"),
    Metric("policy_loss", "", "The policy's loss on the latest batch", "train/actor_loss"),
    Metric("q_value", "reward", "The mean predicted value in the latest batch", "train/q_value"),
)


@dataclass(frozen=True)
class Needs:
    """All that the rest of Volery knows of an algorithm, beside its `AlgorithmConfig`."""

    window: Window
    period: int = 1
    """The updates after which `plan` repeats itself."""


class Algorithm(nn.Module, ABC):
    """Everything that an update changes is in the state dict, so checkpoints need no help from subclasses."""

    Config: ClassVar[type[AlgorithmConfig]]
    metrics: ClassVar[tuple[Metric, ...]]
    policy: Policy

    @abstractmethod
    def __init__(self, config: Any, spec: Spec, backend: Backend) -> None:
        super().__init__()

    @staticmethod
    @abstractmethod
    def needs(config: Any, spec: Spec) -> Needs:
        """Raises UnfitSpace."""

    @staticmethod
    @abstractmethod
    def make_policy(config: Any, spec: Spec) -> Policy: ...

    @abstractmethod
    def plan(self, updates: int) -> Iterator[Step]:
        """The steps of the next update, after `updates` earlier ones. Any branching belongs here, not in a step."""
