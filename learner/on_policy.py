"""The settings and the minibatch sampler that on-policy algorithms share."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from volery.common.replay import SampleWindow
from volery.common.settings import NonNegative, Positive, PositiveCount, with_defaults, without_settings
from volery.common.spec import ArraySpec, Spec
from volery.learner.algorithm_config import REPLAY_SETTINGS, AlgorithmConfig
from volery.learner.algorithms.base import Requirements
from volery.learner.networks.stochastic import StochasticConfig


@without_settings(*REPLAY_SETTINGS)
@with_defaults(warmup_steps=0, width=64, activation="tanh", image_features=512)
@with_defaults(learning_rate_schedule="linear")
class OnPolicyConfig(StochasticConfig, AlgorithmConfig):
    """The settings shared by the algorithms that learn from whole rollouts: PPO, APPO and REINFORCE."""

    usual_augment: ClassVar[str] = "none"
    corrects_policy_lag: ClassVar[bool] = False
    """Whether it can learn from steps that older weights took, so that the actors need not wait for each update."""

    default_discriminator_steps: ClassVar[int] = 10

    round_steps: Annotated[PositiveCount, Field(ge=2, le=1 << 24)] = 2048
    """The rollout length: env steps per rollout, summed over all envs of all actors. Learning from one rollout counts
    as one update. Raise it for less noisy gradients, or if there are many envs."""
    learning_rate: Positive = 3e-4
    """Adam's learning rate. Lower it if learning is unstable, or raise it if learning is steady but slow."""
    max_gradient_norm: Positive = 0.5
    """The threshold for gradient clipping: a gradient with a larger norm is scaled down to it."""
    entropy_weight: NonNegative = 0.0
    """The entropy coefficient: the weight of the bonus for the policy's entropy. Raise it if the policy stops exploring
    too early. For ppo and appo with discrete actions, the default is 0.01."""
    normalize_returns: bool = True
    """Train the critic on returns that are standardised by their running mean and variance."""

    @property
    def depends_on_actor_count(self) -> bool:
        """True, because with more environments each one's part of a rollout is shorter."""
        return True

    @property
    def samples_per_update(self) -> int:
        return self.round_steps

    def needs(self, spec: Spec, extras: dict[str, ArraySpec]) -> Requirements:
        """Asks for undiscounted single steps: a batch's discount is 1, or 0 after a terminal step."""
        window = SampleWindow(discount=1.0, stack=spec.stack, clip_rewards=self.clip_rewards, extras=extras)
        # Probabilities are compared with the actors' fp32 ones, and small networks gain nothing from bf16.
        return Requirements(window, prefers_fp32=not spec.images)

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        return {"activation": "relu", "depth": 1, "width": 512} if spec.images else {}


class Minibatches(nn.Module):
    """Splits a rollout into shuffled minibatches, each made of sequences of `length` consecutive steps.

    Its position is held in a tensor, so that it can be captured.
    """

    order: Tensor
    offsets: Tensor

    def __init__(self, steps: int, size: int, length: int) -> None:
        super().__init__()
        self.count, self._length = steps // size, length
        self.register_buffer("order", torch.zeros(self.count, size // length, dtype=torch.long), persistent=False)
        self.register_buffer("offsets", torch.arange(length)[:, None], persistent=False)

    def shuffle(self) -> None:
        starts = torch.rand(self.order.numel(), device=self.order.device).argsort() * self._length
        self.order.copy_(starts.view_as(self.order))

    def take(self) -> Tensor:
        """Returns the row indices of the next minibatch: [length, sequences]."""
        self.order.copy_(self.order.roll(1, dims=0))
        return self.order[0] + self.offsets
