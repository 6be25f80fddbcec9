"""Adversarial imitation: a reward that is learned by telling demonstrated steps from the policy's."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from volery.common.metrics import Metric
from volery.common.settings import NonNegative, Positive, PositiveCount, Settings
from volery.common.spec import Spec
from volery.learner.backend.backend import Backend
from volery.learner.batch import Batch, Update, UpdateStep
from volery.learner.imitation.base import ImitationAlgorithm
from volery.learner.losses.auxiliary import discriminator_loss, gradient_penalty
from volery.learner.networks.actions import UnboundedActionScale
from volery.learner.networks.encoders import OneHot


class AdversarialConfig(Settings):
    """The settings that GAIL and AIRL add to those of their learner."""

    critic_settings: ClassVar[Collection[str]] = ("discriminator_width",)
    fixed_settings: ClassVar[Mapping[str, Any]] = {"n_step": 1, "reward_streams": {}, "demo_share": None}

    learner: Literal["sac", "ppo"] = "sac"
    """The RL algorithm that trains the policy on the learned reward; its settings apply too. The default is ppo if
    actions are discrete."""
    discriminator_width: Annotated[PositiveCount, Field(le=16_384)] = 128
    """Units in each of the discriminator's two hidden layers."""
    discriminator_learning_rate: Positive = 1e-3
    """Adam's learning rate for the discriminator, which stays constant. Lower it if discriminator_loss falls to nearly
    0."""
    discriminator_steps: Annotated[PositiveCount, Field(le=1_000)] | None = None
    """The discriminator's gradient steps in each update, each on the whole batch or rollout. By default, 1 for sac and
    10 for ppo."""
    gradient_penalty: NonNegative = 0.1
    """The weight of the penalty on the reward network's squared gradient, taken at points between demonstrated steps
    and the policy's. Raise it for a smoother reward."""
    clip_rewards: bool = Field(default=False, exclude=True)  # the environment's rewards are never used
    normalize_rewards: bool = Field(default=False, exclude=True)

    @model_validator(mode="after")
    def _check_fixed_settings(self) -> Self:
        for name, neutral in self.fixed_settings.items():
            if getattr(self, name, neutral) != neutral:
                raise ValueError(f"the reward is learned for each of the policy's own steps, so leave out algo.{name}")
        return self

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        learner_defaults: dict[str, Any] = super().defaults_for(spec)  # type: ignore[misc]
        return learner_defaults | {"learner": "ppo" if spec.action.discrete else "sac"}


class DiscriminatorInput(NamedTuple):
    """A batch of steps, in the form that the reward networks take."""

    inputs: Tensor
    """[B, features + actions]"""
    batch: Batch


def discriminator_mlp(inputs: int, width: int) -> nn.Module:
    """Uses torch's plain layers, because the gradient penalty differentiates twice."""
    layers = nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    return nn.Sequential(*layers, nn.Flatten(0))


class AdversarialImitation(ImitationAlgorithm):
    """The base class of GAIL and AIRL: trains a discriminator, and replaces each batch's rewards with learned ones.

    Observations go through the policy's encoder, so demonstrations are normalised like the run's own steps.
    """

    demonstrations = "paired"
    metrics = (
        Metric("discriminator_loss", "nats", "The discriminator's cross-entropy; 0.69 is chance", "train/disc_loss"),
        Metric("learned_reward", "", "The mean learned reward in the latest batch", "train/learned_reward"),
    )

    def __init__(self, config: Any, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        action, self._features = spec.action, self.policy.encoder.size
        self.actions = backend.place(OneHot(action) if action.discrete else UnboundedActionScale(spec))
        inputs = self._features + (sum(action.choices) if action.discrete else action.size)
        self.discriminator = backend.place(self.networks(self._features, inputs))
        self.discriminator_optimizer = backend.optimizer(self.discriminator, config.discriminator_learning_rate)
        self._discriminator_steps = config.discriminator_steps or config.default_discriminator_steps

    @abstractmethod
    def networks(self, features: int, inputs: int) -> nn.ModuleDict:
        """Builds the discriminator's networks. The one named `step` scores an observation's features and the action."""

    @abstractmethod
    def logit(self, steps: DiscriminatorInput) -> Tensor:
        """Returns the discriminator's logit, [B], which is high for a demonstrated step."""

    @abstractmethod
    def reward(self, steps: DiscriminatorInput) -> Tensor: ...

    def augmented(self, batch: Batch) -> Batch:
        """Augments the demonstrated images too, or the discriminator could tell the two apart by the augmentation."""
        demonstrated = self.learner.augmented(_demo_batch(batch)).columns
        return Batch(self.learner.augmented(batch).columns | {f"demo_{name}": x for name, x in demonstrated.items()})

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield from [self.update_discriminator] * self._discriminator_steps
        yield self.relabel
        yield from self.learner.plan(updates)

    def update_discriminator(self, batch: Batch) -> Update:
        demonstrated, collected = self._steps(_demo_batch(batch)), self._steps(batch)
        loss = discriminator_loss(self.logit(demonstrated), self.logit(collected))
        interpolated = collected.inputs.lerp(
            demonstrated.inputs, torch.rand_like(collected.inputs[:, :1])
        ).requires_grad_()
        penalty = gradient_penalty(self.discriminator["step"](interpolated), interpolated)
        self.discriminator_optimizer.minimize(loss + self.config.gradient_penalty * penalty)
        return Update({"discriminator_loss": loss.detach()})

    @torch.no_grad()
    def relabel(self, batch: Batch) -> Update:
        """Overwrites the batch's rewards for the steps that follow. Replay stores no learned reward, so none goes
        stale."""
        batch.reward.copy_(reward := self.reward(self._steps(batch)))
        return Update({"learned_reward": reward})

    def _steps(self, batch: Batch) -> DiscriminatorInput:
        action = batch.action.reshape(len(batch.action), -1)
        action = (
            self.actions.to_unit(action) if isinstance(self.actions, UnboundedActionScale) else self.actions(action)
        )
        return DiscriminatorInput(torch.cat([self.policy.encoder.frozen(batch.obs).float(), action], dim=1), batch)


def _demo_batch(batch: Batch) -> Batch:
    columns = {name.removeprefix("demo_"): x for name, x in batch.columns.items() if name.startswith("demo_")}
    return Batch(columns | {"weight": batch.weight})
