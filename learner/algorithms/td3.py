"""Twin delayed DDPG (Fujimoto et al., 2018, "Addressing Function Approximation Error in Actor-Critic Methods")."""

from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from volery.common.settings import NonNegative, PositiveCount, with_defaults
from volery.common.spec import Spec
from volery.learner.algorithm_config import TwinCriticConfig
from volery.learner.algorithms.base import ACTOR_CRITIC_METRICS, Algorithm, Requirements, critic_metrics
from volery.learner.backend.backend import Backend
from volery.learner.backend.optimizer import minimize
from volery.learner.batch import Batch, Update, UpdateStep
from volery.learner.losses.td import smoothed_action
from volery.learner.networks.deterministic import DeterministicPolicy, DeterministicPolicyConfig
from volery.learner.networks.mlp import Critics


@with_defaults(learning_rate_schedule="cooldown")
class TD3Config(DeterministicPolicyConfig, TwinCriticConfig):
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
        self.values = backend.place(config.critic_values())
        self.critics = backend.place(Critics(spec, self.policy.encoder, config, count=2, atoms=self.values.atoms))
        self.target_head = backend.target(self.policy.head)
        self.target_critics = backend.target(self.critics)
        self.reward_scale = backend.place(config.reward_scale(self.critics, self.target_critics))
        self.encoder_optimizer = backend.optimizer(self.policy.encoder, config.scheduled(config.critic_learning_rate))
        self.policy_optimizer = backend.optimizer(self.policy.head, config.policy_schedule())
        self.critic_optimizer = backend.optimizer(self.critics, config.scheduled(config.critic_learning_rate))

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield self.update_critics
        if (updates + 1) % self.config.policy_delay == 0:
            yield self.update_policy

    def update_critics(self, batch: Batch) -> Update:
        self.policy.encoder.observe(batch.obs)
        target = self.smoothed_target(batch, self.reward_scale(batch.reward))
        features = self.policy.encoder.encode_once(batch)
        outputs = self.critics(features, self.policy.actions.to_unit(batch.action), batch.obs)  # [2, B]
        loss, errors = self.values.loss(outputs, target, batch.weight)
        minimize(loss, self.critic_optimizer, self.encoder_optimizer)
        values = self.values.mean(outputs.detach())
        return Update(critic_metrics(loss, values, self.reward_scale, self.values.atoms), errors)

    @torch.no_grad()
    def smoothed_target(self, batch: Batch, reward: Tensor) -> Tensor:
        """Bootstraps from the lower target critic, at the target policy's action with smoothing noise added."""
        action = self.target_head(features := self.policy.encoder(batch.next_obs))
        std, clip = self.config.target_noise_std, self.config.target_noise_clip
        action = smoothed_action(action, torch.randn_like(action), std, clip)
        return self.values.target(self.target_critics(features, action, batch.next_obs), reward, batch.discount)

    def update_policy(self, batch: Batch) -> Update:
        features = self.policy.encoder.reuse(batch)
        outputs = self.critics(features, action := self.policy.head(features), batch.obs)
        loss, reported = self.policy_loss(batch, action, self.values.mean(outputs[0]))  # only the first critic is used
        self.policy_optimizer.minimize(loss)
        self.target_head.follow(self.config.tau)
        self.target_critics.follow(self.config.tau)
        return Update({"policy_loss": reported})

    def policy_loss(self, batch: Batch, action: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss of the policy's actions, which have these values, and that loss as a metric."""
        return (loss := -value.mean()), self.reward_scale.unscaled(loss)
