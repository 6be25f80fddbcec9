"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from collections.abc import Iterator

import torch

from volery.common.settings import with_defaults
from volery.common.spec import Spec
from volery.learner.algorithm_config import ActorCriticConfig
from volery.learner.algorithms.base import ACTOR_CRITIC_METRICS, Algorithm, critic_metrics
from volery.learner.backend.backend import Backend
from volery.learner.backend.optimizer import minimize
from volery.learner.batch import Batch, Update, UpdateStep
from volery.learner.losses.td import td_loss, td_target
from volery.learner.networks.deterministic import DeterministicPolicy, DeterministicPolicyConfig
from volery.learner.networks.mlp import Critics
from volery.learner.networks.scaling import RewardScale


@with_defaults(learning_rate_schedule="cooldown")
class DDPGConfig(DeterministicPolicyConfig, ActorCriticConfig):
    """The settings of DDPG."""


class DDPG(Algorithm):
    """DDPG: a deterministic policy and one critic, each with a target network."""

    Config = DDPGConfig
    capturable = True
    metrics = ACTOR_CRITIC_METRICS
    policy: DeterministicPolicy

    @staticmethod
    def make_policy(config: DDPGConfig, spec: Spec) -> DeterministicPolicy:
        return DeterministicPolicy(spec, config)

    def __init__(self, config: DDPGConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config = config
        self.policy = backend.place(self.make_policy(config, spec))
        self.critic = backend.place(Critics(spec, self.policy.encoder, config, count=1))
        self.target_head = backend.target(self.policy.head)
        self.target_critic = backend.target(self.critic)
        self.reward_scale = backend.place(
            RewardScale(self.critic, self.target_critic, enabled=config.normalize_rewards)
        )
        self.encoder_optimizer = backend.optimizer(self.policy.encoder, config.scheduled(config.critic_learning_rate))
        self.policy_optimizer = backend.optimizer(self.policy.head, config.policy_schedule())
        self.critic_optimizer = backend.optimizer(self.critic, config.scheduled(config.critic_learning_rate))

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield self.update_critic
        yield self.update_policy

    def update_critic(self, batch: Batch) -> Update:
        self.policy.encoder.observe(batch.obs)
        reward = self.reward_scale(batch.reward)
        with torch.no_grad():
            features = self.policy.encoder(batch.next_obs)
            next_value = self.target_critic(features, self.target_head(features), batch.next_obs)[0]
            target = td_target(reward, batch.discount, next_value)
        features = self.policy.encoder.encode_once(batch)
        values = self.critic(features, self.policy.actions.to_unit(batch.action), batch.obs)  # [1, B]
        error = values - target
        loss = td_loss(error, batch.weight, self.config.critic_loss)
        minimize(loss, self.critic_optimizer, self.encoder_optimizer)
        return Update(critic_metrics(loss, values, self.reward_scale), error.detach()[0].abs())

    def update_policy(self, batch: Batch) -> Update:
        features = self.policy.encoder.reuse(batch)
        loss = -self.critic(features, self.policy.head(features), batch.obs).mean()
        self.policy_optimizer.minimize(loss)
        self.target_head.follow(self.config.tau)
        self.target_critic.follow(self.config.tau)
        return Update({"policy_loss": self.reward_scale.unscaled(loss)})
