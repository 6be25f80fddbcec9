"""Soft actor-critic (Haarnoja et al., 2018, "Soft Actor-Critic Algorithms and Applications").

With more than two critics it is RLPD's ensemble (Ball et al., 2023).
"""

import functools
import math
from collections.abc import Collection, Iterator
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from volery.common.metrics import Metric
from volery.common.settings import Positive, PositiveCount
from volery.common.spec import Spec
from volery.learner.algorithm_config import TwinCriticConfig
from volery.learner.algorithms.base import ACTOR_CRITIC_METRICS, ENTROPY, Algorithm, Requirements, critic_metrics
from volery.learner.backend.backend import Backend
from volery.learner.backend.optimizer import minimize
from volery.learner.batch import Batch, Update, UpdateStep
from volery.learner.networks.gaussian import GaussianPolicy
from volery.learner.networks.mlp import ActorCriticNetworkConfig, Critics


class SACConfig(ActorCriticNetworkConfig, TwinCriticConfig):
    """The settings of SAC."""

    policy_settings: ClassVar[Collection[str]] = ("state_independent_std",)
    critic_settings: ClassVar[Collection[str]] = ("temperature", "critics")

    temperature: Positive | None = None
    """The entropy coefficient alpha, in the reward's units: its initial value, or its fixed one without
    learn_temperature. By default, temperature_scale times the rewards' root mean square, or 1 without
    normalize_rewards."""
    temperature_scale: Positive = 0.1
    """The factor in the default of temperature. Lower it if rewards are rare, and so values differ little."""
    learn_temperature: bool = True
    """Tune the temperature automatically, at the critics' learning rate, to hold the policy at target_entropy."""
    target_entropy: float | None = None
    """The entropy that learn_temperature aims for, in nats, for actions scaled to [-1, 1]. By default, minus the number
    of action dimensions. Raise it to explore more."""
    target_entropy_scale: Positive = 1.0
    """The factor on the default of target_entropy. Lower it to explore more."""
    backup_entropy: bool = True
    """Add the next step's entropy bonus to the critics' target. Turn it off if a success ends the episode, and with it
    the bonus."""
    critics: Annotated[PositiveCount, Field(le=64)] = 2
    """The number of critics in the ensemble. With more than target_critics, the policy maximises their mean value."""
    target_critics: PositiveCount = 2
    """How many critics, drawn at random for each update, give the minimum that the target bootstraps from."""
    policy_delay: Annotated[PositiveCount, Field(le=1_000)] = 1
    """Critic updates for each update of the policy and the temperature."""
    state_independent_std: bool = False
    """Learn one standard deviation for each action dimension, the same in every state."""

    @model_validator(mode="after")
    def _check_critics(self) -> Self:
        if self.target_critics > self.critics:
            raise ValueError(f"algo.target_critics is {self.target_critics}, but algo.critics only {self.critics}")
        return self


class Temperature(nn.Module):
    """SAC's entropy coefficient alpha, stored as its logarithm."""

    def __init__(self, initial: float) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor(math.log(initial)))

    def forward(self) -> Tensor:
        return self.log.detach().exp()


class SAC(Algorithm):
    """SAC: a squashed Gaussian policy, critics with target networks, and a learned temperature."""

    Config = SACConfig
    capturable = True
    metrics = (
        *ACTOR_CRITIC_METRICS,
        Metric("temperature", "", "The weight of entropy against reward", "train/ent_coef"),
        ENTROPY,
    )
    policy: GaussianPolicy

    @staticmethod
    def needs(config: SACConfig, spec: Spec) -> Requirements:
        return Requirements(config.window(spec), period=config.policy_delay)

    @staticmethod
    def make_policy(config: SACConfig, spec: Spec) -> GaussianPolicy:
        return GaussianPolicy(spec, config, config.state_independent_std)

    def __init__(self, config: SACConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config = config
        usual_entropy = -config.target_entropy_scale * spec.action.size
        self.target_entropy = usual_entropy if config.target_entropy is None else config.target_entropy
        self.has_ensemble = config.critics > config.target_critics
        self.policy = backend.place(self.make_policy(config, spec))
        self.values = backend.place(config.critic_values())
        self.critics = backend.place(Critics(spec, self.policy.encoder, config, config.critics, self.values.atoms))
        usual_temperature = config.temperature_scale if config.normalize_rewards else 1
        self.temperature = backend.place(Temperature(config.temperature or usual_temperature))
        self.target_critics = backend.target(self.critics)
        self.reward_scale = backend.place(config.reward_scale(self.critics, self.target_critics))
        self.encoder_optimizer = backend.optimizer(self.policy.encoder, config.scheduled(config.critic_learning_rate))
        self.policy_optimizer = backend.optimizer(self.policy.head, config.policy_schedule())
        self.critic_optimizer = backend.optimizer(self.critics, config.scheduled(config.critic_learning_rate))
        self.temperature_optimizer = backend.optimizer(self.temperature, config.scheduled(config.critic_learning_rate))

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield self.update_critics
        if (updates + 1) % self.config.policy_delay == 0:
            yield self.update_policy

    def update_critics(self, batch: Batch) -> Update:
        """Equation 5."""
        self.policy.encoder.observe(batch.obs)
        target = self.soft_target(batch, self.reward_scale(batch.reward))
        features = self.policy.encoder.encode_once(batch)
        outputs = self.critics(features, self.policy.actions.to_unit(batch.action), batch.obs)  # [critics, B]
        loss, errors = self.values.loss(outputs, target, batch.weight)
        minimize(loss, self.critic_optimizer, self.encoder_optimizer)
        self.target_critics.follow(self.config.tau)
        values = self.values.mean(outputs.detach())
        return Update(critic_metrics(loss, values, self.reward_scale, self.values.atoms), errors)

    def alpha(self) -> Tensor:
        """Returns the temperature in the critics' units. A temperature that the user set is in the reward's units."""
        temperature: Tensor = self.temperature()
        return self.reward_scale.scaled(temperature) if self.config.temperature else temperature

    @torch.no_grad()
    def soft_target(self, batch: Batch, reward: Tensor) -> Tensor:
        """Equation 3, using the lowest of the target critics. The next step's entropy bonus joins the reward."""
        features = self.policy.encoder(batch.next_obs)
        action, log_density = self.policy.head.sample(features)
        if self.config.backup_entropy:
            reward = reward - batch.discount * self.alpha() * log_density
        outputs = self.target_critics(features, action, batch.next_obs)
        if self.has_ensemble:
            shuffled = torch.rand(self.config.critics, device=outputs.device).argsort()
            outputs = outputs.index_select(0, shuffled[: self.config.target_critics])
        return self.values.target(outputs, reward, batch.discount)

    def update_policy(self, batch: Batch) -> Update:
        """Equations 9 and 18. The temperature's loss is taken on its logarithm, which keeps it positive."""
        features, temperature = self.policy.encoder.reuse(batch), self.alpha()
        action, log_density = self.policy.head.sample(features)
        values = self.values.mean(self.critics(features, action, batch.obs))
        value = values.mean(0) if self.has_ensemble else functools.reduce(torch.minimum, values)
        loss = (temperature * log_density - value).mean()
        self.policy_optimizer.minimize(loss)
        entropy = -log_density.detach().mean()
        if self.config.learn_temperature:
            self.temperature_optimizer.minimize(self.temperature.log * (entropy - self.target_entropy))
        unscaled = self.reward_scale.unscaled
        return Update({"policy_loss": unscaled(loss), "temperature": unscaled(temperature), "entropy": entropy})
