"""The metrics that several algorithms have."""

from torch import Tensor

from volery.common.metric import Metric
from volery.learner.batch import Tree
from volery.learner.networks.scaling import RewardScale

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


def critic_metrics(loss: Tensor, values: Tensor, scale: RewardScale) -> Tree:
    """In the reward's own units."""
    return {"critic_loss": scale.unscaled(loss, power=2), "q_value": scale.unscaled(values.detach().mean())}


def q_metrics(loss: Tensor, values: Tensor, scale: RewardScale) -> Tree:
    return dict(zip(("q_loss", "q_value"), critic_metrics(loss, values, scale).values(), strict=True))
