"""Adversarial inverse reinforcement learning (Fu et al., 2018), over SAC or PPO."""

from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from volery.learner.imitation.adversarial import (
    AdversarialConfig,
    AdversarialImitation,
    DiscriminatorInput,
    discriminator_mlp,
)

_MIN_LOG_DENSITY = -10.0  # so that an action that the policy would never take cannot dominate the logit


class AIRLConfig(AdversarialConfig):
    """The settings that AIRL adds to those of its learner."""

    @model_validator(mode="after")
    def _refuse_memory(self) -> Self:
        if getattr(self, "memory_units", 0):
            raise ValueError("airl needs the policy's density at single steps, so leave out algo.memory_units")
        return self


class AIRL(AdversarialImitation):
    """AIRL: the discriminator is built from a reward and a shaping potential, and the policy learns from their sum."""

    ImitationConfig = AIRLConfig
    capturable = True

    def networks(self, features: int, inputs: int) -> nn.ModuleDict:
        width = self.config.discriminator_width
        return nn.ModuleDict(
            {"step": discriminator_mlp(inputs, width), "potential": discriminator_mlp(features, width)}
        )

    def logit(self, steps: DiscriminatorInput) -> Tensor:
        """Equation 2: f - log pi(a | s)."""
        with torch.no_grad():
            log_density = self.policy.log_density(steps.batch.obs, steps.batch.action)
        return self.reward(steps) - log_density.clamp(min=_MIN_LOG_DENSITY)

    def reward(self, steps: DiscriminatorInput) -> Tensor:
        """Equation 4: f = g(s, a) + discount h(s') - h(s). Only h(s') is masked at a terminal step."""
        batch, potential = steps.batch, self.discriminator["potential"]
        h, next_h = (potential(self.policy.encoder.frozen(obs).float()) for obs in (batch.obs, batch.next_obs))
        shaped: Tensor = (
            self.discriminator["step"](steps.inputs) + self.config.discount * (batch.discount > 0) * next_h - h
        )
        return shaped
