"""DrQ-v2 (Yarats et al., 2021, "Mastering Visual Continuous Control"): DDPG with two critics, on shifted images."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from volery.common.agent import Explore
from volery.common.metrics import Metric
from volery.common.settings import Count, NonNegative, with_defaults
from volery.common.spec import Spec
from volery.learner.algorithm_config import ActorCriticConfig
from volery.learner.algorithms.base import ACTOR_CRITIC_METRICS, Algorithm, critic_metrics
from volery.learner.backend.backend import Backend, linear_schedule
from volery.learner.backend.optimizer import minimize
from volery.learner.batch import Batch, TensorDict, Update, UpdateStep
from volery.learner.losses.td import smoothed_action, td_loss, td_target
from volery.learner.networks.actions import ActionScale
from volery.learner.networks.deterministic import DeterministicHead
from volery.learner.networks.encoders import Encoder
from volery.learner.networks.images import EncoderName
from volery.learner.networks.layers import initialize_orthogonally
from volery.learner.networks.mlp import ActorCriticNetworkConfig, Critics
from volery.learner.networks.policy import ActResult, Policy, ScheduledValue, normal_like
from volery.learner.networks.scaling import RewardScale


@with_defaults(
    updates_per_step=0.5,
    warmup_steps=2_000,
    n_step=3,
    width=1024,
    policy_learning_rate=1e-4,
    critic_learning_rate=1e-4,
    tau=0.01,
)
class DrQv2Config(ActorCriticNetworkConfig, ActorCriticConfig):
    """The settings of DrQ-v2."""

    usual_encoder: ClassVar[EncoderName] = "drq"
    made_for_images: ClassVar[bool] = True

    noise_start: NonNegative = 1.0
    """The standard deviation of the exploration noise at the first step, for actions scaled to [-1, 1]."""
    noise_end: NonNegative = 0.1
    """The standard deviation of the exploration noise from noise_steps on."""
    noise_steps: Count = 100_000
    """Env steps over which the exploration noise falls from noise_start to noise_end. The paper uses 100,000 for easy
    tasks, 500,000 for medium ones and 2e6 for hard ones."""
    noise_clip: NonNegative = 0.3
    """The limit on the action noise inside updates: it is clipped to ± this. Exploration noise is not clipped."""

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        """Changes nothing, because the published defaults are for images already."""
        return {}

    def noise_std(self, env_steps: float) -> float:
        return linear_schedule(self.noise_start, self.noise_end, self.noise_steps, env_steps)


class DrQv2Policy(Policy):
    """A deterministic policy that explores with Gaussian noise, whose standard deviation follows a schedule."""

    capturable = True

    def __init__(self, spec: Spec, config: DrQv2Config) -> None:
        super().__init__()
        self.encoder = Encoder(spec, config)
        self.actions = ActionScale(spec)
        self.head = DeterministicHead(self.encoder, self.actions.size, config)
        self.noise_std = ScheduledValue(lambda explore: config.noise_std(explore.env_steps))

    def act(self, obs: TensorDict, state: TensorDict, explore: Explore | None) -> ActResult:
        action = self.head(self.encoder.perceive(obs, explore))
        if explore:
            action = action + self.noise_std(explore) * normal_like(action, explore)
        return self.actions.to_env(action), state


class DrQv2(Algorithm):
    """DrQ-v2: two critics with target networks, and a policy that shares their encoder."""

    Config = DrQv2Config
    capturable = True
    metrics = (
        *ACTOR_CRITIC_METRICS,
        Metric("noise_std", "", "The standard deviation of the exploration noise", "train/std"),
    )
    policy: DrQv2Policy

    @staticmethod
    def make_policy(config: DrQv2Config, spec: Spec) -> DrQv2Policy:
        return DrQv2Policy(spec, config)

    def __init__(self, config: DrQv2Config, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config = config
        self.policy = backend.place(initialize_orthogonally(self.make_policy(config, spec)))
        critics = Critics(spec, self.policy.encoder, config, count=2)
        self.critics = backend.place(initialize_orthogonally(critics))
        self.target_critics = backend.target(self.critics)
        self.reward_scale = backend.place(
            RewardScale(self.critics, self.target_critics, enabled=config.normalize_rewards)
        )
        self.encoder_optimizer = backend.optimizer(self.policy.encoder, config.scheduled(config.critic_learning_rate))
        self.policy_optimizer = backend.optimizer(self.policy.head, config.policy_schedule())
        self.critic_optimizer = backend.optimizer(self.critics, config.scheduled(config.critic_learning_rate))
        self.noise_std = backend.scalar(lambda progress: config.noise_std(config.env_steps(progress.updates)))

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield self.update

    def update(self, batch: Batch) -> Update:
        """Algorithm 1. Only the critics' loss trains the encoder."""
        self.policy.encoder.observe(batch.obs)
        features = self.policy.encoder(batch.obs)
        critics = self.update_critics(batch, features)
        policy_loss = self.update_policy(batch, features.detach())
        self.target_critics.follow(self.config.tau)
        return Update(critics.metrics | {"policy_loss": policy_loss, "noise_std": self.noise_std}, critics.errors)

    def update_critics(self, batch: Batch, features: Tensor) -> Update:
        reward = self.reward_scale(batch.reward)
        with torch.no_grad():
            next_features = self.policy.encoder(batch.next_obs)
            value = self.target_critics(next_features, self.noisy_action(next_features), batch.next_obs).amin(0)
            target = td_target(reward, batch.discount, value)
        values = self.critics(features, self.policy.actions.to_unit(batch.action), batch.obs)  # [2, B]
        error = values - target
        loss = td_loss(error, batch.weight, self.config.critic_loss)
        minimize(loss, self.critic_optimizer, self.encoder_optimizer)
        return Update(critic_metrics(loss, values, self.reward_scale), error.detach().abs().mean(0))

    def update_policy(self, batch: Batch, features: Tensor) -> Tensor:
        loss = -torch.minimum(*self.critics(features, self.noisy_action(features), batch.obs)).mean()
        self.policy_optimizer.minimize(loss)
        return self.reward_scale.unscaled(loss)

    def noisy_action(self, features: Tensor) -> Tensor:
        """Returns the policy's action plus clipped noise. The gradient passes straight through the clamp at ±1."""
        mean: Tensor = self.policy.head(features)
        noisy = smoothed_action(mean, torch.randn_like(mean), self.noise_std, self.config.noise_clip)
        return mean + (noisy - mean).detach()
