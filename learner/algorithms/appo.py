"""APPO, or asynchronous PPO: the clipped objective on V-trace's estimates (IMPALA, Espeholt et al., 2018).

The steps come from older weights, the behaviour policy mu. V-trace corrects for that. The ratio is clipped around the
policy at the start of the update, and not around mu, so that the lag does not use up the clip range.
At no lag this is PPO. With one gradient step on each rollout the ratio is 1, and it is IMPALA.
"""

from typing import ClassVar

import torch
from torch import Tensor

from volery.common.metrics import Metric
from volery.common.settings import Positive
from volery.common.spec import Spec
from volery.learner.algorithms.ppo import PPO, PPOConfig
from volery.learner.backend.backend import Backend
from volery.learner.batch import Batch, Update
from volery.learner.losses.policy import vtrace
from volery.learner.networks.stochastic import CHOICE, LOG_PROB


class APPOConfig(PPOConfig):
    """The settings of APPO."""

    corrects_policy_lag: ClassVar[bool] = True

    importance_clip: Positive = 10.0
    """V-trace's rho-bar: the cap on the importance weight of each step's error and advantage. IMPALA's is 1, which
    with several epochs shrinks a Gaussian policy's noise too early. Lower values have less variance and more bias."""
    trace_clip: Positive = 1.0
    """V-trace's c-bar: the cap on the importance weights that carry later errors back to a step."""


class APPO(PPO):
    """APPO: PPO's updates on steps that older weights took, while the actors go on collecting."""

    Config = APPOConfig
    capturable = True
    metrics = (
        *PPO.metrics,
        Metric(
            "importance_weight",
            "",
            "The mean of a rollout's importance weights, each capped at 1. It is 1 at no policy lag",
            "train/importance_weight",
        ),
    )
    config: APPOConfig
    log_probs: Tensor

    def __init__(self, config: APPOConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.register_buffer("log_probs", torch.zeros_like(self.advantages), persistent=False)

    @torch.no_grad()
    def estimate_advantages(self, batch: Batch) -> Update:
        """Older weights computed the stored LSTM states. So, as in `update`, only each sequence's first is used."""
        config, policy = self.config, self.policy
        features, state = policy.step_through(policy.encoder(batch.obs), batch.columns, config.sequence_steps)
        distribution = policy.distribution(policy.head(features), batch.obs)
        self.log_probs.copy_(policy.actions.log_prob(distribution, batch.columns[CHOICE]))
        weight = (self.log_probs - batch.columns[LOG_PROB]).exp()  # pi / mu
        rho, c = weight.clamp(max=config.importance_clip), weight.clamp(max=config.trace_clip)
        values, next_values = self.predict_returns(batch, features, state)
        returns, advantages = vtrace(
            *self.rewards_and_discounts(batch),
            values,
            next_values,
            batch.columns["continues"],
            rho,
            c,
            config.gae_lambda,
        )
        if config.normalize_advantages:  # a baseline that was not weighted like them would push the policy away from mu
            advantages = advantages - rho[:, None] * advantages.sum(dim=0) / rho.sum().clamp(min=1e-30)
        return Update(self.set_targets(advantages, returns, values) | {"importance_weight": weight.clamp(max=1)})

    def old_log_probs(self, batch: Batch) -> Tensor:
        return self.log_probs
