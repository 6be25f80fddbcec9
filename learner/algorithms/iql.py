"""Implicit Q-learning (Kostrikov et al., 2022)."""

from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from volery.common.settings import NonNegative, with_defaults
from volery.common.spec import Spec
from volery.learner.algorithm_config import ActorCriticConfig, OfflineConfig
from volery.learner.algorithms.base import ACTOR_CRITIC_METRICS, VALUE_LOSS, Algorithm, critic_metrics
from volery.learner.backend.backend import Backend
from volery.learner.backend.optimizer import minimize
from volery.learner.batch import Batch, Update, UpdateStep
from volery.learner.losses.offline_rl import advantage_weights, expectile_loss
from volery.learner.losses.td import td_loss, td_target
from volery.learner.networks.actions import require_bounded_actions
from volery.learner.networks.mlp import Critics
from volery.learner.networks.scaling import RewardScale
from volery.learner.networks.stochastic import StochasticConfig, StochasticPolicy

_MAX_WEIGHT = 100.0


@with_defaults(policy_learning_rate=3e-4, critic_learning_rate=3e-4, squash="clip", learning_rate_schedule="cooldown")
class IQLConfig(StochasticConfig, ActorCriticConfig, OfflineConfig):
    """The settings of IQL."""

    expectile: Annotated[float, Field(gt=0, lt=1)] = 0.7
    """The expectile of the action values that a state's value is fitted to. 0.5 values the data's own policy, and
    nearer 1 values its best actions. Try 0.9 for sparse rewards."""
    inverse_temperature: NonNegative = 3.0
    """The paper's beta: the policy clones each action with the weight exp(beta × advantage). 0 is behaviour cloning.
    Try 10 for sparse rewards."""


class IQL(Algorithm):
    """IQL: two critics, a state-value function, and a policy that clones the data's better actions.

    No action outside the data is ever valued.
    """

    Config = IQLConfig
    capturable = True
    metrics = (*ACTOR_CRITIC_METRICS, VALUE_LOSS)
    policy: StochasticPolicy

    @staticmethod
    def make_policy(config: IQLConfig, spec: Spec) -> StochasticPolicy:
        require_bounded_actions(spec)
        return StochasticPolicy(spec, config)

    def __init__(self, config: IQLConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config = config
        self.policy = policy = backend.place(self.make_policy(config, spec))
        self.critics = backend.place(Critics(spec, policy.encoder, config, count=2))
        self.value = backend.place(Critics(spec, policy.encoder, config, count=1, takes_action=False))
        self.target_critics = backend.target(self.critics)
        self.reward_scale = backend.place(
            RewardScale(self.critics, self.target_critics, self.value, enabled=config.normalize_rewards)
        )
        after_encoder = nn.ModuleList([policy.trunk, policy.head, policy.actions])
        self.policy_optimizer = backend.optimizer(after_encoder, config.policy_schedule())
        self.encoder_optimizer = backend.optimizer(policy.encoder, config.scheduled(config.critic_learning_rate))
        self.critic_optimizer = backend.optimizer(self.critics, config.scheduled(config.critic_learning_rate))
        self.value_optimizer = backend.optimizer(self.value, config.scheduled(config.critic_learning_rate))

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield self.update_critics
        yield self.update_value_and_policy

    def update_critics(self, batch: Batch) -> Update:
        """Equation 6."""
        self.policy.encoder.observe(batch.obs)
        reward = self.reward_scale(batch.reward)
        with torch.no_grad():
            next_value = self.value(self.policy.encoder(batch.next_obs), None, batch.next_obs)[0]
        features = self.policy.encoder.encode_once(batch)
        values = self.critics(features, self.policy.actions.to_choice(batch.action), batch.obs)  # [2, B]
        error = values - td_target(reward, batch.discount, next_value)
        loss = td_loss(error, batch.weight, self.config.critic_loss)
        minimize(loss, self.critic_optimizer, self.encoder_optimizer)
        self.target_critics.follow(self.config.tau)
        return Update(critic_metrics(loss, values, self.reward_scale), error.detach().abs().mean(0))

    def update_value_and_policy(self, batch: Batch) -> Update:
        """Equations 5 and 7, which share the advantage of the data's action."""
        features, action = self.policy.encoder.reuse(batch), self.policy.actions.to_choice(batch.action)
        with torch.no_grad():
            q = self.target_critics(features, action, batch.obs).amin(0)
        advantage = q - self.value(features, None, batch.obs)[0]
        value_loss = (batch.weight * expectile_loss(advantage, self.config.expectile)).mean()
        self.value_optimizer.minimize(value_loss)

        weight = batch.weight * advantage_weights(advantage.detach(), self.config.inverse_temperature, _MAX_WEIGHT)
        policy_loss = -(weight * self._log_density(features, action, batch)).mean()
        self.policy_optimizer.minimize(policy_loss)
        return Update({"value_loss": self.reward_scale.unscaled(value_loss, 2), "policy_loss": policy_loss.detach()})

    def _log_density(self, features: Tensor, action: Tensor, batch: Batch) -> Tensor:
        outputs = self.policy.head(self.policy.step(features, {})[0])
        return self.policy.actions.log_prob(self.policy.distribution(outputs, batch.obs), action)
