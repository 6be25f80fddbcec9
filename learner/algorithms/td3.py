"""Twin delayed DDPG (Fujimoto et al., 2018, "Addressing Function Approximation Error in Actor-Critic Methods")."""

from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from volery.common.settings import NonNegative, PositiveCount, with_defaults
from volery.common.spec import Spec
from volery.learner.algorithm_config import ActorCriticConfig
from volery.learner.algorithms.base import ACTOR_CRITIC_METRICS, Algorithm, Requirements, critic_metrics
from volery.learner.backend.backend import Backend
from volery.learner.backend.optimizer import minimize
from volery.learner.batch import Batch, Update, UpdateStep
from volery.learner.losses.td import smoothed_action, td_loss, td_target
from volery.learner.networks.deterministic import DeterministicPolicy, DeterministicPolicyConfig
from volery.learner.networks.mlp import Critics
from volery.learner.networks.scaling import RewardScale


@with_defaults(learning_rate_schedule="cooldown")
class TD3Config(DeterministicPolicyConfig, ActorCriticConfig):
    """The settings of TD3."""

    policy_delay: Annotated[PositiveCount, Field(le=1_000)] = 2
    """Critic updates for each update of the policy and the target networks."""
    target_noise_std: NonNegative = 0.2
    """The standard deviation of the target policy smoothing noise, for actions scaled to [-1, 1]."""
    target_noise_clip: NonNegative = 0.5
    """The limit on the target policy smoothing noise: it is clipped to ± this."""


class TD3(Algorithm):
    """TD3: DDPG with two critics, delayed policy updates and target policy smoothing."""

    Config = TD3Config
    capturable = True
    metrics = ACTOR_CRITIC_METRICS
    policy: DeterministicPolicy

    @staticmethod
    def needs(config: TD3Config, spec: Spec) -> Requirements:
        return Requirements(config.window(spec), period=config.policy_delay)

    @staticmethod
    def make_policy(config: TD3Config, spec: Spec) -> DeterministicPolicy:
        return DeterministicPolicy(spec, config)

    def __init__(self, config: TD3Config, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config = config
        self.policy = backend.place(self.make_policy(config, spec))
        self.critics = backend.place(Critics(self.policy.encoder, spec.action.size, config, count=2))
        self.target_head = backend.target(self.policy.head)
        self.target_critics = backend.target(self.critics)
        self.reward_scale = backend.place(
            RewardScale(self.critics, self.target_critics, enabled=config.normalize_rewards)
        )
        self.encoder_optimizer = backend.optimizer(self.policy.encoder, config.scheduled(config.critic_learning_rate))
        self.policy_optimizer = backend.optimizer(self.policy.head, config.policy_schedule())
        self.critic_optimizer = backend.optimizer(self.critics, config.scheduled(config.critic_learning_rate))

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield self.update_critics
        if (updates + 1) % self.config.policy_delay == 0:
            yield self.update_policy

    def update_critics(self, batch: Batch) -> Update:
        self.policy.encoder.observe(batch.obs)
        reward = self.reward_scale(batch.reward)
        with torch.no_grad():
            target = td_target(reward, batch.discount, self.smoothed_value(self.policy.encoder(batch.next_obs)))
        values = self.critics(self.policy.encoder(batch.obs), self.policy.actions.to_unit(batch.action))  # [2, B]
        error = values - target
        loss = td_loss(error, batch.weight, self.config.critic_loss)
        minimize(loss, self.critic_optimizer, self.encoder_optimizer)
        return Update(critic_metrics(loss, values, self.reward_scale), error.detach().abs().mean(0))

    def smoothed_value(self, features: Tensor) -> Tensor:
        """Returns the lower target critic's value of the target policy's action, with smoothing noise added: [B]."""
        action = self.target_head(features)
        std, clip = self.config.target_noise_std, self.config.target_noise_clip
        values: Tensor = self.target_critics(features, smoothed_action(action, torch.randn_like(action), std, clip))
        return values.amin(0)

    def update_policy(self, batch: Batch) -> Update:
        features = self.policy.encoder.frozen(batch.obs)
        loss = -self.critics(features, self.policy.head(features))[0].mean()  # only the first critic is used
        self.policy_optimizer.minimize(loss)
        self.target_head.follow(self.config.tau)
        self.target_critics.follow(self.config.tau)
        return Update({"policy_loss": self.reward_scale.unscaled(loss)})
