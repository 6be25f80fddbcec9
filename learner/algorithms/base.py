"""The base class of algorithms, and the metrics that several of them share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from volery.common.metrics import Metric
from volery.common.replay import SampleWindow
from volery.common.spec import Spec
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.backend.backend import Backend
from volery.learner.batch import Batch, TensorDict, UpdateStep
from volery.learner.networks.policy import Policy
from volery.learner.networks.scaling import RewardScale


@dataclass(frozen=True)
class Requirements:
    """All that the rest of Volery knows of an algorithm, beside its `AlgorithmConfig`."""

    window: SampleWindow
    period: int = 1
    """The updates within which `plan` has yielded each of its steps. Any other is not captured."""
    prefers_fp32: bool = False
    """With learner.precision auto, it trains in fp32 even on hardware that has bf16."""
    demonstrations: Literal["mixed", "paired", "only"] | None = None
    """If it needs demonstrations: whether they are mixed into each batch, paired with it, or all that it holds."""


class Algorithm(nn.Module, ABC):
    """Everything that an update changes is in the state dict, so checkpoints need no help from subclasses."""

    Config: ClassVar[type[AlgorithmConfig]] = AlgorithmConfig
    metrics: ClassVar[tuple[Metric, ...]] = ()
    capturable: ClassVar[bool] = False
    """A promise that its steps may be recorded once and replayed, as they depend on nothing that changes in Python. It
    counts only in the class that makes it, and not in a subclass."""
    policy: Policy

    @abstractmethod
    def __init__(self, config: Any, spec: Spec, backend: Backend) -> None:
        super().__init__()

    @classmethod
    def config_for(cls, given: Mapping[str, Any]) -> type[AlgorithmConfig]:
        """The class of its settings, which may depend on some that are given."""
        return cls.Config

    @classmethod
    def learners(cls) -> tuple[str, ...]:
        """The algorithms that may train its policy, if it is built on another."""
        return ()

    @classmethod
    def metrics_for(cls, config: Any) -> tuple[Metric, ...]:
        return cls.metrics

    @staticmethod
    def needs(config: Any, spec: Spec) -> Requirements:
        """Raises UnfitSpace, as `make_policy` may."""
        return Requirements(config.window(spec))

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
    def plan(self, updates: int) -> Iterator[UpdateStep]:
        """The steps of the next update, after `updates` earlier ones. Any branching belongs here, not in a step."""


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


def critic_metrics(loss: Tensor, values: Tensor, scale: RewardScale) -> TensorDict:
    """In the reward's own units."""
    return {"critic_loss": scale.unscaled(loss, power=2), "q_value": scale.unscaled(values.detach().mean())}


def q_metrics(loss: Tensor, values: Tensor, scale: RewardScale) -> TensorDict:
    return dict(zip(("q_loss", "q_value"), critic_metrics(loss, values, scale).values(), strict=True))
