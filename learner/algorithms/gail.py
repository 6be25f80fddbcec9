"""Generative adversarial imitation learning (Ho and Ermon, 2016), over SAC or PPO."""

from torch import Tensor, nn
from torch.nn import functional

from volery.learner.imitation.adversarial import Adversarial, AdversarialConfig, Steps, scorer


class GAIL(Adversarial):
    Own = AdversarialConfig
    capturable = True

    def networks(self, features: int, inputs: int) -> nn.ModuleDict:
        return nn.ModuleDict({"step": scorer(inputs, self.config.discriminator_width)})

    def logit(self, steps: Steps) -> Tensor:
        logit: Tensor = self.discriminator["step"](steps.inputs)
        return logit

    def reward(self, steps: Steps) -> Tensor:
        """-log(1 - D). It is always positive, so where failure ends an episode it also pays for surviving."""
        return functional.softplus(self.logit(steps))
