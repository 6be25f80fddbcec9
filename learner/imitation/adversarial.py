"""A reward that is learned by telling demonstrated steps from the policy's."""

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
from volery.learner.losses.auxiliary import discrimination_loss, gradient_penalty
from volery.learner.networks.actions import UnboundedActionScale
from volery.learner.networks.encoders import OneHot

_DISCRIMINATOR_STEPS = {"sac": 1, "ppo": 10}
"""By learner, the default for each of its updates."""


class AdversarialConfig(Settings):
    critic_settings: ClassVar[Collection[str]] = ("discriminator_width",)
    fixed_settings: ClassVar[Mapping[str, Any]] = {"n_step": 1, "reward_streams": {}, "demo_share": None}

    learner: Literal["sac", "ppo"] = "sac"
    """What trains the policy on the learned reward; its settings apply too. By default ppo if actions are discrete."""
    discriminator_width: Annotated[PositiveCount, Field(le=16_384)] = 128
    """Units in each of its two hidden layers."""
    discriminator_learning_rate: Positive = 1e-3
    """Adam's."""
    discriminator_steps: Annotated[PositiveCount, Field(le=1_000)] | None = None
    """Its gradient steps in each update, on the whole batch or round. By default 1 for sac and 10 for ppo."""
    gradient_penalty: NonNegative = 0.1
    """The weight of the squared gradient of the reward network, between demonstrated steps and the policy's."""
    clip_rewards: bool = Field(default=False, exclude=True)  # the environment's are never seen
    normalize_rewards: bool = Field(default=False, exclude=True)

    @model_validator(mode="after")
    def _has_one_step_rewards(self) -> Self:
        for name, neutral in self.fixed_settings.items():
            if getattr(self, name, neutral) != neutral:
                raise ValueError(f"the reward is learned for each of the policy's own steps, so leave out algo.{name}")
        return self

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        of_learner: dict[str, Any] = super().defaults_for(spec)  # type: ignore[misc]
        return of_learner | {"learner": "ppo" if spec.action.discrete else "sac"}


class DiscriminatorInput(NamedTuple):
    """As the reward networks see them."""

    inputs: Tensor
    """[B, features + actions]"""
    batch: Batch


def discriminator_mlp(inputs: int, width: int) -> nn.Module:
    """Plain layers, as the penalty differentiates twice."""
    layers = nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    return nn.Sequential(*layers, nn.Flatten(0))


class AdversarialImitation(ImitationAlgorithm):
    """Observations go through the policy's encoder, so demonstrations are normalised like the run's own steps."""

    demonstrations = "paired"
    metrics = (
        Metric("discriminator_loss", "nats", "Its cross-entropy, which is 0.69 if it cannot tell", "train/disc_loss"),
        Metric("learned_reward", "", "The mean reward that the latest batch was given", "train/learned_reward"),
    )

    def __init__(self, config: Any, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        action, self._features = spec.action, self.policy.encoder.size
        self.actions = backend.place(OneHot(action) if action.discrete else UnboundedActionScale(spec))
        inputs = self._features + (sum(action.choices) if action.discrete else action.size)
        self.discriminator = backend.place(self.networks(self._features, inputs))
        self.discriminator_optimizer = backend.optimizer(self.discriminator, config.discriminator_learning_rate)
        self._discriminator_steps = config.discriminator_steps or _DISCRIMINATOR_STEPS[config.learner]

    @abstractmethod
    def networks(self, features: int, inputs: int) -> nn.ModuleDict:
        """The one named `step` scores an observation's features together with the action."""

    @abstractmethod
    def logit(self, steps: DiscriminatorInput) -> Tensor:
        """[B], high for a demonstrated step."""

    @abstractmethod
    def reward(self, steps: DiscriminatorInput) -> Tensor: ...

    def augmented(self, batch: Batch) -> Batch:
        """Demonstrated images too, or the augmentation itself would tell the two apart."""
        demonstrated = self.learner.augmented(_demonstrated(batch)).columns
        return Batch(self.learner.augmented(batch).columns | {f"demo_{name}": x for name, x in demonstrated.items()})

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield from [self.update_discriminator] * self._discriminator_steps
        yield self.relabel
        yield from self.learner.plan(updates)

    def update_discriminator(self, batch: Batch) -> Update:
        demonstrated, own = self._steps(_demonstrated(batch)), self._steps(batch)
        loss = discrimination_loss(self.logit(demonstrated), self.logit(own))
        between = own.inputs.lerp(demonstrated.inputs, torch.rand_like(own.inputs[:, :1])).requires_grad_()
        penalty = gradient_penalty(self.discriminator["step"](between), between)
        self.discriminator_optimizer.minimize(loss + self.config.gradient_penalty * penalty)
        return Update({"discriminator_loss": loss.detach()})

    @torch.no_grad()
    def relabel(self, batch: Batch) -> Update:
        """In place, for the learner's steps that follow. Replay keeps no learned reward, so none grows stale."""
        batch.reward.copy_(reward := self.reward(self._steps(batch)))
        return Update({"learned_reward": reward})

    def _steps(self, batch: Batch) -> DiscriminatorInput:
        action = batch.action.reshape(len(batch.action), -1)
        action = (
            self.actions.to_unit(action) if isinstance(self.actions, UnboundedActionScale) else self.actions(action)
        )
        return DiscriminatorInput(torch.cat([self.policy.encoder.frozen(batch.obs).float(), action], dim=1), batch)


def _demonstrated(batch: Batch) -> Batch:
    columns = {name.removeprefix("demo_"): x for name, x in batch.columns.items() if name.startswith("demo_")}
    return Batch(columns | {"weight": batch.weight})
