"""Generative adversarial imitation learning (Ho and Ermon, 2016), over SAC or PPO."""

from torch import Tensor, nn
from torch.nn import functional

from volery.learner.imitation.adversarial import (
    AdversarialConfig,
    AdversarialImitation,
    DiscriminatorInput,
    discriminator_mlp,
)


class GAIL(AdversarialImitation):
    """GAIL: the policy is rewarded for steps that a discriminator takes for demonstrated ones."""

    ImitationConfig = AdversarialConfig
    capturable = True

    def networks(self, features: int, inputs: int) -> nn.ModuleDict:
        return nn.ModuleDict({"step": discriminator_mlp(inputs, self.config.discriminator_width)})

    def logit(self, steps: DiscriminatorInput) -> Tensor:
        logit: Tensor = self.discriminator["step"](steps.inputs)
        return logit

    def reward(self, steps: DiscriminatorInput) -> Tensor:
        """-log(1 - D). It is always positive, so where failure ends an episode it also rewards surviving."""
        return functional.softplus(self.logit(steps))
