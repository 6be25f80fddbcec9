"""The vanilla policy gradient (Williams, 1992), with one gradient step for each rollout."""

from collections.abc import Collection, Iterator
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from volery.common.settings import PositiveCount, with_defaults, without_settings
from volery.common.spec import Spec
from volery.learner.algorithms.base import ENTROPY, POLICY_LOSS, VALUE_LOSS, Algorithm, Requirements
from volery.learner.backend.backend import Backend
from volery.learner.batch import Batch, TensorDict, Update, UpdateStep
from volery.learner.losses.policy import generalized_advantages
from volery.learner.networks.scaling import ReturnScale
from volery.learner.networks.stochastic import CHOICE, StochasticPolicy, make_head
from volery.learner.on_policy import OnPolicyConfig


@without_settings("batch_size")
@with_defaults(round_steps=512, learning_rate=3e-3)
class REINFORCEConfig(OnPolicyConfig):
    """The settings of REINFORCE."""

    critic_settings: ClassVar[Collection[str]] = "baseline", "normalize_returns"

    baseline: bool = True
    """Subtract a learned state value from each return, which lowers the variance of the gradient."""
    baseline_steps: Annotated[PositiveCount, Field(le=1_000)] = 10
    """Gradient steps that the baseline takes on each rollout."""


class REINFORCE(Algorithm):
    """REINFORCE: the policy gradient from Monte Carlo returns, with an optional learned baseline."""

    Config = REINFORCEConfig
    capturable = True
    metrics = (POLICY_LOSS, VALUE_LOSS, ENTROPY)
    policy: StochasticPolicy
    returns: Tensor

    @staticmethod
    def needs(config: REINFORCEConfig, spec: Spec) -> Requirements:
        return config.needs(spec, StochasticPolicy.extras(spec))

    @staticmethod
    def make_policy(config: REINFORCEConfig, spec: Spec) -> StochasticPolicy:
        return StochasticPolicy(spec, config)

    def __init__(self, config: REINFORCEConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config = config
        self.policy = self.make_policy(config, spec)
        self.baseline = make_head(self.policy.size, 1, config) if config.baseline else None
        self.scale = ReturnScale(1, config.normalize_returns)
        self.register_buffer("returns", torch.zeros(config.round_steps, 1), persistent=False)
        backend.place(self)
        learning_rate = config.scheduled(config.learning_rate)
        self.policy_optimizer = backend.optimizer(self.policy, learning_rate, max_norm=config.max_gradient_norm)
        self.baseline_optimizer = backend.optimizer(self.baseline or torch.nn.Identity(), learning_rate)

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield self.compute_returns
        yield self.update_policy
        yield from [self.update_baseline] * self.config.baseline_steps * self.config.baseline
        yield self.observe

    @torch.no_grad()
    def compute_returns(self, batch: Batch) -> Update:
        """An episode that is cut off is bootstrapped from the baseline or, without one, from the mean return so far."""
        values, next_values = (self.scale.to_returns(self.baseline_values(obs)) for obs in (batch.obs, batch.next_obs))
        reward, discount = batch.reward[:, None], self.config.discount * batch.discount[:, None]
        returns = values + generalized_advantages(
            reward, discount, values, next_values, batch.columns["continues"], 1.0
        )
        self.scale.observe(returns)
        self.returns.copy_(self.scale.to_predicted(returns))
        return Update()

    def update_policy(self, batch: Batch) -> Update:
        policy, weight = self.policy, (self.returns - self.baseline_values(batch.obs).detach())[:, 0]
        distribution = policy.distribution(policy.head(policy.unroll(batch.obs)), batch.obs)
        loss = -(weight * policy.actions.log_prob(distribution, batch.columns[CHOICE])).mean()
        entropy = policy.actions.entropy(distribution)
        self.policy_optimizer.minimize(loss - self.config.entropy_weight * entropy)
        return Update({"policy_loss": loss.detach(), "entropy": entropy.detach()})

    def update_baseline(self, batch: Batch) -> Update:
        loss = (self.baseline_values(batch.obs) - self.returns).square().mean() / 2
        self.baseline_optimizer.minimize(loss)
        return Update({"value_loss": loss.detach()})

    def observe(self, batch: Batch) -> Update:
        self.policy.encoder.observe(batch.obs)
        return Update()

    def baseline_values(self, obs: TensorDict) -> Tensor:
        """Returns the baseline's raw outputs, before `scale` turns them into returns: [B, 1]."""
        if self.baseline is None:
            return torch.zeros_like(self.returns)
        with torch.no_grad():
            features = self.policy.unroll(obs)
        return self.baseline.forward(features)
