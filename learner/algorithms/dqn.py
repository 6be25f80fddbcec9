"""Deep Q-learning (Mnih et al., 2015), with each of Rainbow's additions (Hessel et al., 2018) as a setting."""

from collections.abc import Iterator

import torch

from volery.common.settings import with_defaults
from volery.common.spec import Spec
from volery.learner.algorithm_config import QLearningConfig
from volery.learner.algorithms.base import Q_METRICS, Algorithm, Requirements, q_metrics
from volery.learner.backend.backend import Backend
from volery.learner.batch import Batch, Update, UpdateStep
from volery.learner.losses.td import select_action
from volery.learner.networks.encoders import Encoder
from volery.learner.networks.q import QPolicy


@with_defaults(updates_per_step=0.25, batch_size=128, n_step=3, learning_rate_schedule="linear")
class DQNConfig(QLearningConfig):
    """The settings of DQN.

    The learning rate decays by default: at a constant rate, a policy that has solved a small task often loses it again.
    """


class DQN(Algorithm):
    """DQN: Q-learning from replay, with a target network that is copied at intervals."""

    Config = DQNConfig
    capturable = True
    metrics = Q_METRICS
    policy: QPolicy

    @staticmethod
    def needs(config: DQNConfig, spec: Spec) -> Requirements:
        return Requirements(config.window(spec), period=2)

    @staticmethod
    def make_policy(config: DQNConfig, spec: Spec) -> QPolicy:
        return QPolicy(spec, config, Encoder(spec, config))

    def __init__(self, config: DQNConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config = config
        self.policy = backend.place(self.make_policy(config, spec))
        self.target_network = backend.target(self.policy.network)
        self.reward_scale = backend.place(config.reward_scale(self.policy.network, self.target_network))
        self.optimizer = config.optimizer(backend, self.policy.network, config.max_gradient_norm)

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        if updates % self.config.target_interval == 0:
            yield self.update_target
        yield self.update

    def update_target(self, batch: Batch) -> Update:
        self.target_network.follow(1.0)
        return Update()

    def update(self, batch: Batch) -> Update:
        network, value_distribution = self.policy.network, self.policy.network.head.returns
        network.encoder.observe(batch.obs)
        reward = self.reward_scale(batch.reward)
        with torch.no_grad():
            next_q = self.target_network(batch.next_obs)
            selector_q = network(batch.next_obs) if self.config.double else next_q
            allowed = self.policy.actions.allowed(batch.next_obs)
            target = value_distribution.target(next_q, selector_q, reward, batch.discount, allowed)
        outputs = select_action(network(batch.obs), self.policy.actions.to_index(batch.action))  # [B, atoms]
        losses, errors = value_distribution.loss(outputs, target)
        loss = (batch.weight * losses).mean()
        self.optimizer.minimize(loss)
        return Update(q_metrics(loss, value_distribution.mean(outputs.detach()), self.reward_scale), errors)
