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
from volery.learner.batch import Batch, TensorDict, Update, UpdateStep
from volery.learner.networks.policy import Policy
from volery.learner.networks.scaling import RewardScale


@dataclass(frozen=True)
class Requirements:
    """What an algorithm needs from the rest of Volery, which knows only this and its `AlgorithmConfig`."""

    window: SampleWindow
    period: int = 1
    """The number of updates within which `plan` yields every one of its steps. Steps seen only later are not
    captured."""
    prefers_fp32: bool = False
    """Whether learner.precision auto means fp32, even on hardware that has bf16."""
    demonstrations: Literal["mixed", "paired", "only"] | None = None
    """How it uses demonstrations, if it needs them: mixed into each batch, paired with it, or as the whole batch."""
    preparation_updates: int = 0
    """How many times `prepare` is called before the first update."""
    preparation_name: str = "preparing"
    """What the status calls that, as in "training the renderer"."""


class Algorithm(nn.Module, ABC):
    """The base class of algorithms. A subclass builds its networks and optimisers, and defines the steps of an update.

    Everything that an update changes is in the state dict, so checkpoints need no help from subclasses.
    """

    Config: ClassVar[type[AlgorithmConfig]] = AlgorithmConfig
    metrics: ClassVar[tuple[Metric, ...]] = ()
    capturable: ClassVar[bool] = False
    """Whether its steps may be recorded once and replayed, because they depend on nothing that changes in Python.
    Subclasses do not inherit this: each class must set it itself."""
    policy: Policy

    @abstractmethod
    def __init__(self, config: Any, spec: Spec, backend: Backend) -> None:
        super().__init__()

    @classmethod
    def config_for(cls, given: Mapping[str, Any]) -> type[AlgorithmConfig]:
        """Returns the class of its settings, which may depend on the settings that the user gave."""
        return cls.Config

    @classmethod
    def learners(cls) -> tuple[str, ...]:
        """Returns the algorithms that may train its policy, if it wraps another as the imitation algorithms do."""
        return ()

    @classmethod
    def metrics_for(cls, config: Any) -> tuple[Metric, ...]:
        return cls.metrics

    @staticmethod
    def needs(config: Any, spec: Spec) -> Requirements:
        """Returns what it needs from replay and the learner. Like `make_policy`, it may raise UnsupportedSpace."""
        return Requirements(config.window(spec))

    @staticmethod
    @abstractmethod
    def make_policy(config: Any, spec: Spec) -> Policy: ...

    def augmented(self, batch: Batch) -> Batch:
        """Returns the batch that the steps receive, with augmented images.

        Your own version of this is never captured, so it may use any operation.
        """
        augment = self.policy.encoder.augment
        if not augment.shapes:
            return batch
        return Batch(batch.columns | augment(batch.obs)).with_trees(next=augment.for_target(batch.next_obs))

    def prepare(self, updates: int) -> Update:
        """One update that needs no steps, such as of a model that learns from generated data, after `updates` of them.

        It is never captured, and `backend.scalar` does not follow it.
        """
        raise NotImplementedError

    @abstractmethod
    def plan(self, updates: int) -> Iterator[UpdateStep]:
        """Yields the steps of the next update, after `updates` earlier ones. Branch here, and never in a step."""


_Q_VALUE = Metric("q_value", "reward", "The mean predicted value in the latest batch", "train/q_value")
POLICY_LOSS = Metric("policy_loss", "", "The policy's loss on the latest batch", "train/actor_loss")
VALUE_LOSS = Metric("value_loss", "", "The value function's loss on the latest batch", "train/value_loss")
ENTROPY = Metric("entropy", "nats", "The policy's entropy on the latest batch", "train/entropy")
Q_METRICS = (Metric("q_loss", "", "The Q-network's loss on the latest batch", "train/loss"), _Q_VALUE)
ACTOR_CRITIC_METRICS = (
    Metric("critic_loss", "", "The critics' loss on the latest batch", "train/critic_loss"),
    POLICY_LOSS,
    _Q_VALUE,
)


def critic_metrics(loss: Tensor, values: Tensor, scale: RewardScale, atoms: int = 1) -> TensorDict:
    """Returns the critics' metrics in the reward's own units. The cross-entropy of several atoms has none."""
    loss = scale.unscaled(loss, power=2) if atoms == 1 else loss.detach()
    return {"critic_loss": loss, "q_value": scale.unscaled(values.detach().mean())}


def q_metrics(loss: Tensor, values: Tensor, scale: RewardScale) -> TensorDict:
    return dict(zip(("q_loss", "q_value"), critic_metrics(loss, values, scale).values(), strict=True))
