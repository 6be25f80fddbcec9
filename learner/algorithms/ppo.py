"""Proximal policy optimisation (Schulman et al., 2017), with the clipped objective."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from volery.common.metrics import Metric
from volery.common.replay import INFO_PREFIX
from volery.common.settings import (
    Count,
    FromJson,
    NonNegative,
    Positive,
    PositiveCount,
    Settings,
    UnitInterval,
    with_defaults,
)
from volery.common.spec import ArraySpec, Spec
from volery.learner.algorithms.base import ENTROPY, POLICY_LOSS, VALUE_LOSS, Algorithm, Requirements
from volery.learner.backend.backend import Backend
from volery.learner.batch import Batch, TensorDict, Update, UpdateStep
from volery.learner.losses.policy import clipped_objective, generalized_advantages, standardized, value_loss
from volery.learner.networks.privileged import PrivilegedConfig, PrivilegedFeatures
from volery.learner.networks.scaling import ReturnScale
from volery.learner.networks.stochastic import CHOICE, LOG_PROB, MEMORY, StochasticPolicy, make_head
from volery.learner.on_policy import Minibatches, OnPolicyConfig

_ENV_REWARD = "reward"


class RewardStream(Settings):
    """One of the rewards in `reward_streams`. Without a discount of its own, it uses algo.discount."""

    discount: UnitInterval | None = None
    weight: float = 1.0


@with_defaults(batch_size=64)
class PPOConfig(PrivilegedConfig, OnPolicyConfig):
    """The settings of PPO."""

    policy_settings: ClassVar[Collection[str]] = "memory_units", "critic"
    critic_settings: ClassVar[Collection[str]] = ("normalize_returns",)

    epochs: Annotated[PositiveCount, Field(le=1_000)] = 10
    """Passes over each rollout, in minibatches of batch_size. Lower it if approximate_kl or clipped_share is high."""
    gae_lambda: UnitInterval = 0.95
    """GAE's lambda, from one-step advantages (0) to full Monte Carlo returns (1). Lower values have less variance and
    more bias."""
    ratio_clip: Positive = 0.2
    """PPO's clip range epsilon: the probability ratio is clipped to 1 ± epsilon. Lower it for smaller policy
    updates."""
    target_kl: Positive | None = None
    """Adapt the learning rate after each minibatch, to keep the KL divergence from the rollout's policy near this
    value (rsl_rl's desired_kl). The rate stays between 1e-5 and 1e-2. Off by default."""
    value_clip: Positive | None = None
    """Clip each value prediction to this distance from the critic's output before the update, in standard deviations
    of the returns (raw units without normalize_returns). Off by default."""
    value_weight: NonNegative = 0.5
    """The value function coefficient: the weight of the critic's loss in the total loss."""
    normalize_advantages: bool = True
    """Standardise the advantages in each minibatch."""
    critic: Literal["separate", "shared"] = "separate"
    """Whether the critic has its own hidden layers or shares the policy's. The encoder and the LSTM are always
    shared."""
    memory_units: Annotated[Count, Field(le=4096)] = 0
    """The size of an LSTM after the encoder, or 0 for none. Use one if a single observation does not show the state."""
    sequence_steps: Annotated[PositiveCount, Field(le=1024)] = 16
    """With memory_units, the number of consecutive steps that gradients flow back through (truncated BPTT)."""
    reward_streams: Annotated[dict[str, RewardStream], Field(max_length=32), FromJson] = Field(default_factory=dict)
    """Several rewards to learn from, as a table or JSON. Each key is a key of the environment's info, or reward for its
    usual reward; each gets a value head, and may set a discount and a weight. By default, only the usual reward."""

    @model_validator(mode="after")
    def _check_divisible(self) -> Self:
        if self.round_steps % self.batch_size:
            raise ValueError(
                f"algo.round_steps ({self.round_steps}) must be a multiple of algo.batch_size ({self.batch_size})"
            )
        if self.memory_units and self.batch_size % self.sequence_steps:
            raise ValueError(f"algo.batch_size ({self.batch_size}) must be a multiple of algo.sequence_steps")
        if self.privileged and self.critic == "shared":
            raise ValueError("algo.privileged needs a critic with layers of its own: add --algo.critic separate")
        return self

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        for_images = {"round_steps": 1024, "batch_size": 256, "epochs": 4, "critic": "shared", "ratio_clip": 0.1}
        for_discrete = {"entropy_weight": 0.01} if spec.action.discrete else {}
        return super().defaults_for(spec) | for_discrete | (for_images if spec.images else {})

    @property
    def streams(self) -> dict[str, RewardStream]:
        return self.reward_streams or {_ENV_REWARD: RewardStream()}


class AdaptiveRate(nn.Module):
    """A learning rate that falls when the policy moves too far from the rollout's, and rises when it hardly moves."""

    rate: Tensor
    scheduled: Tensor
    """The rate after `learning_rate_schedule`, which the optimiser reads."""

    def __init__(self, config: PPOConfig, backend: Backend) -> None:
        super().__init__()
        self._target, self._decay = config.target_kl or 0.0, backend.scalar(config.scheduled(1.0))
        self.register_buffer("rate", torch.tensor(config.learning_rate))
        self.register_buffer("scheduled", self.rate.clone(), persistent=False)

    def adapt(self, divergence: Tensor) -> None:
        lowered = (self.rate / 1.5).where(divergence > 2 * self._target, self.rate)
        self.rate.copy_((self.rate * 1.5).where(divergence < self._target / 2, lowered).clamp(1e-5, 1e-2))
        self.scheduled.copy_(self.rate * self._decay)


class PPO(Algorithm):
    """PPO: several epochs of minibatch steps on each rollout, with a clipped policy objective and GAE."""

    Config = PPOConfig
    capturable = True
    metrics: ClassVar[tuple[Metric, ...]] = (
        *(POLICY_LOSS, VALUE_LOSS, ENTROPY),
        Metric(
            "approximate_kl",
            "nats",
            "The KL divergence from the policy before the update, on the last minibatch",
            "train/approx_kl",
        ),
        Metric(
            "clipped_share",
            "",
            "The fraction of the last minibatch whose probability ratio was clipped",
            "train/clip_fraction",
        ),
        Metric(
            "explained_variance",
            "",
            "The fraction of the variance of a rollout's returns that the critic predicted",
            "train/explained_variance",
        ),
    )
    policy: StochasticPolicy
    discounts: Tensor
    weights: Tensor
    advantages: Tensor
    old_values: Tensor
    targets: Tensor

    @staticmethod
    def needs(config: PPOConfig, spec: Spec) -> Requirements:
        rewards = {INFO_PREFIX + name: ArraySpec(dtype="float32") for name in config.streams if name != _ENV_REWARD}
        return config.needs(spec, StochasticPolicy.extras(spec, config.memory_units) | rewards)

    @staticmethod
    def make_policy(config: PPOConfig, spec: Spec) -> StochasticPolicy:
        return StochasticPolicy(spec, config, config.memory_units, len(config.streams) * (config.critic == "shared"))

    def __init__(self, config: PPOConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config, streams = config, config.streams.values()
        self.policy = self.make_policy(config, spec)
        self.privileged = PrivilegedFeatures(spec, config, config.image_features)
        inputs = self.policy.size + self.privileged.size
        self.critic = make_head(inputs, len(streams), config) if config.critic == "separate" else None
        self.adaptive_rate = AdaptiveRate(config, backend) if config.target_kl else None
        self.scale = ReturnScale(len(streams), config.normalize_returns)
        self.minibatches = Minibatches(
            config.round_steps, config.batch_size, config.sequence_steps if config.memory_units else 1
        )
        buffers = {
            "discounts": torch.tensor(
                [config.discount if stream.discount is None else stream.discount for stream in streams]
            ),
            "weights": torch.tensor([stream.weight for stream in streams]),
            "advantages": torch.zeros(config.round_steps),
            "old_values": torch.zeros(config.round_steps, len(streams)),
            "targets": torch.zeros(config.round_steps, len(streams)),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)
        backend.place(self)
        trained = {"policy": self.policy, "critic": self.critic or nn.Identity(), "privileged": self.privileged}
        rate = self.adaptive_rate.scheduled if self.adaptive_rate else config.scheduled(config.learning_rate)
        self.optimizer = backend.optimizer(nn.ModuleDict(trained), rate, 1e-5, config.max_gradient_norm)

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield self.estimate_advantages
        for _ in range(self.config.epochs):
            yield self.shuffle
            yield from [self.update] * self.minibatches.count
        yield self.observe

    @torch.no_grad()
    def estimate_advantages(self, batch: Batch) -> Update:
        """Runs before any gradient step, so each stored LSTM state is what the current weights would compute."""
        features, state = self.policy.step(self.policy.encoder(batch.obs), batch.columns)
        values, next_values = self.predict_returns(batch, features, state)
        advantages = generalized_advantages(
            *self.rewards_and_discounts(batch), values, next_values, batch.columns["continues"], self.config.gae_lambda
        )
        return Update(self.set_targets(advantages, values + advantages, values))

    def shuffle(self, batch: Batch) -> Update:
        self.minibatches.shuffle()
        return Update()

    def update(self, batch: Batch) -> Update:
        """Equation 9, on the next minibatch."""
        config, policy, columns = self.config, self.policy, batch.columns
        rows = (sequences := self.minibatches.take()).flatten()
        obs = {name: value.index_select(0, rows) for name, value in batch.obs.items()}
        memory = (columns[MEMORY][sequences], columns["continues"][sequences - 1]) if config.memory_units else ()
        outputs = policy.head(features := policy.unroll(obs, *memory))
        choice, old_log_prob, advantage, old_values, targets = (
            column.index_select(0, rows)
            for column in (columns[CHOICE], self.old_log_probs(batch), self.advantages, self.old_values, self.targets)
        )
        distribution = policy.distribution(outputs, obs)
        ratio = (log_ratio := policy.actions.log_prob(distribution, choice) - old_log_prob).exp()
        advantage = standardized(advantage) if config.normalize_advantages else advantage
        policy_loss = clipped_objective(ratio, advantage, config.ratio_clip).mean()
        critic_loss = value_loss(self.values(features, obs, outputs), old_values, targets, config.value_clip).mean()
        entropy = policy.actions.entropy(distribution)
        divergence = (change := ratio.detach() - 1) - log_ratio.detach()
        if self.adaptive_rate:
            self.adaptive_rate.adapt(divergence.mean())
        self.optimizer.minimize(policy_loss + config.value_weight * critic_loss - config.entropy_weight * entropy)
        losses = {"policy_loss": policy_loss.detach(), "value_loss": critic_loss.detach(), "entropy": entropy.detach()}
        return Update(losses | {"approximate_kl": divergence, "clipped_share": change.abs() > config.ratio_clip})

    def observe(self, batch: Batch) -> Update:
        """Updates the observation statistics. It runs last, so that learning uses the statistics that acting used."""
        self.policy.encoder.observe(batch.obs)
        return Update()

    def old_log_probs(self, batch: Batch) -> Tensor:
        """The actions' log-probabilities before this update, around which the ratio is clipped."""
        return batch.columns[LOG_PROB]

    def rewards_and_discounts(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Both are [T, streams]."""
        rewards = [
            batch.reward if name == _ENV_REWARD else batch.columns[INFO_PREFIX + name] for name in self.config.streams
        ]
        return torch.stack(rewards, dim=1), batch.discount[:, None] * self.discounts

    def predict_returns(self, batch: Batch, features: Tensor, state: TensorDict) -> tuple[Tensor, Tensor]:
        """Returns the values of `obs` and `next_obs`, [T, streams], from the features and the state after `obs`."""
        next_features, _ = self.policy.step(self.policy.encoder(batch.next_obs), state)
        self.old_values.copy_(self.values(features, batch.obs))  # raw outputs, which updating the scale does not change
        return self.scale.to_returns(self.old_values), self.scale.to_returns(self.values(next_features, batch.next_obs))

    def set_targets(self, advantages: Tensor, returns: Tensor, values: Tensor) -> TensorDict:
        """Keeps what the minibatches will learn from, and returns its metrics. All three are [T, streams]."""
        self.scale.observe(returns)
        self.advantages.copy_(advantages @ self.weights)
        self.targets.copy_(self.scale.to_predicted(returns))
        unexplained, total = (x.double().var(dim=0).sum() for x in (returns - values, returns))
        return {"explained_variance": (1 - unexplained / total).where(total > 0, total)}

    def values(self, features: Tensor, obs: TensorDict, outputs: Tensor | None = None) -> Tensor:
        """Returns the critic's raw outputs, before `scale` turns them into returns: [B, streams].

        `outputs` are those of the policy's head, if they are at hand.
        """
        if self.critic:
            return self.critic.forward(self.privileged.forward(features, obs))
        return (self.policy.head.forward(features) if outputs is None else outputs)[:, self.policy.actions.outputs :]
