"""The metrics that several algorithms have."""

from volery.common.metric import Metric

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
