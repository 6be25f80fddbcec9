"""Q-networks for discrete actions, and the policy that takes their best action."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from volery.common.agent import Explore
from volery.common.settings import Count, Positive, PositiveCount, UnitInterval
from volery.common.spec import Spec
from volery.learner.backend.backend import linear_schedule
from volery.learner.batch import TensorDict
from volery.learner.losses.td import CategoricalQValue, LossKind, ScalarQValue, ValueDistribution
from volery.learner.networks.actions import ActionIndex
from volery.learner.networks.encoders import Encoder
from volery.learner.networks.layers import HiddenLinear, LayerNorm, OutputLinear
from volery.learner.networks.mlp import ACTIVATIONS, NetworkConfig
from volery.learner.networks.policy import ActResult, Policy, ScheduledValue, normal_like, uniform_like

Noise = Callable[[Tensor], Tensor] | None
"""Returns standard normal numbers in the shape of a tensor. With None, noisy layers use their mean weights."""


class QConfig(NetworkConfig):
    """The settings of a Q-network, and of how its policy explores."""

    policy_settings: ClassVar[Collection[str]] = "dueling", "noisy", "categorical", "atoms", "value_min", "value_max"

    dueling: bool = True
    """Use a dueling network: separate streams for the state's value and each action's advantage."""
    noisy: bool = False
    """Use noisy networks: explore through learned noise on the weights of the layers after the encoder."""
    noisy_std: Positive = 0.5
    """The initial noise scale of noisy layers (sigma 0). A weight's standard deviation starts at this divided by the
    square root of the layer's inputs."""
    categorical: bool = False
    """Predict a distribution of returns (C51), with a cross-entropy loss."""
    atoms: Annotated[PositiveCount, Field(ge=2, le=1001)] = 51
    """With categorical, the number of evenly spaced returns (atoms) in the distribution."""
    value_min: float | None = None
    """With categorical, the lowest return in the distribution (V min), in the reward's units. If neither this nor
    value_max is set, the range adapts to the returns; if only value_max is, this is -10."""
    value_max: float | None = None
    """With categorical, the highest return in the distribution (V max), in the reward's units. If neither this nor
    value_min is set, the range adapts to the returns; if only value_min is, this is 10."""
    q_loss: LossKind = "huber"
    """The Q-network's loss function, unless categorical is on. huber is less sensitive to outliers, as it grows only
    linearly for errors beyond 1."""
    exploration: Literal["schedule", "ladder"] = "schedule"
    """How epsilon, the chance of a random action, is set. schedule lowers it over the run, and ladder gives each actor
    its own fixed value, as in Ape-X."""
    epsilon_start: UnitInterval = 1.0
    """With exploration schedule, the chance of a random action (epsilon) at the first step."""
    epsilon_end: UnitInterval = 0.05
    """With exploration schedule, the chance of a random action (epsilon) from epsilon_steps on."""
    epsilon_steps: Count = 10_000
    """Env steps over which epsilon falls from epsilon_start to epsilon_end. Raise it if rewards are hard to find."""
    ladder_epsilon: UnitInterval = 0.4
    """With exploration ladder, the first actor's epsilon. Actor i uses this to the power 1 + 7 i / (ladder_rungs -
    1)."""
    ladder_rungs: Annotated[PositiveCount, Field(ge=2)] = 8
    """With exploration ladder, the number of different epsilons. Further actors start again from the first."""

    @model_validator(mode="after")
    def _check_value_range(self) -> Self:
        if self.value_range and self.value_range[0] >= self.value_range[1]:
            raise ValueError("algo.value_min must be below algo.value_max")
        return self

    @property
    def value_range(self) -> tuple[float, float] | None:
        if self.value_min is None and self.value_max is None:
            return None
        return -10.0 if self.value_min is None else self.value_min, 10.0 if self.value_max is None else self.value_max

    def epsilon(self, explore: Explore) -> float:
        if self.exploration == "ladder":  # Horgan et al., 2018
            return math.pow(self.ladder_epsilon, 1 + 7 * (explore.slot % self.ladder_rungs) / (self.ladder_rungs - 1))
        return linear_schedule(self.epsilon_start, self.epsilon_end, self.epsilon_steps, explore.env_steps)


class NoisyLinear(nn.Module):
    """A linear layer that, with `std`, has factorised noise on its weights (Fortunato et al., 2018).

    The noise scales the inputs and outputs. That is equivalent, and avoids building a noisy weight matrix.
    """

    def __init__(
        self, layer_class: type[HiddenLinear | OutputLinear], inputs: int, outputs: int, std: float | None
    ) -> None:
        super().__init__()
        self.sizes = [inputs, outputs]
        self.mean = layer_class(inputs, outputs)
        self.std = layer_class(inputs, outputs) if std else None
        if std and self.std:
            nn.init.constant_(self.std.weight, std / math.sqrt(inputs))
            nn.init.constant_(self.std.bias, std / math.sqrt(outputs))

    def forward(self, x: Tensor, noise: Noise) -> Tensor:
        output: Tensor = self.mean(x)
        if self.std is None or noise is None:
            return output
        sample = noise(x.new_empty(sum(self.sizes), dtype=torch.float32))
        input_noise, output_noise = (sample.sign() * sample.abs().sqrt()).to(x.dtype).split(self.sizes)
        return output.addcmul(self.std(x * input_noise), output_noise.to(output.dtype))


class QHead(nn.Module):
    """The layers from features to [B, actions, atoms]. With dueling, the last hidden layer holds both streams."""

    def __init__(self, features: int, actions: int, config: QConfig) -> None:
        super().__init__()
        self.returns: ValueDistribution = (
            CategoricalQValue(config.atoms, config.value_range) if config.categorical else ScalarQValue(config.q_loss)
        )
        self.outputs = actions * self.returns.atoms
        dense = partial(NoisyLinear, std=config.noisy_std if config.noisy else None)
        widths = [config.width] * (config.depth - 1) + [config.width * (1 + config.dueling)]
        self.first_width = widths[0]
        self.hidden = nn.ModuleList(
            dense(HiddenLinear, *sizes) for sizes in zip([features, *widths], widths, strict=False)
        )
        self.norms = nn.ModuleList(LayerNorm(width) if config.layer_norm else nn.Identity() for width in widths)
        self.activation = ACTIVATIONS[config.activation]()
        self.advantage = dense(OutputLinear, config.width, self.outputs)
        self.value = dense(OutputLinear, config.width, self.returns.atoms) if config.dueling else None
        self._skips_value = config.dueling and not (config.categorical or config.noisy or config.layer_norm)

    def forward(self, x: Tensor, noise: Noise) -> Tensor:
        for layer, norm in zip(self.hidden, self.norms, strict=True):
            if self.value and layer is self.hidden[-1] and x.requires_grad:
                x = x.detach().lerp(x, math.sqrt(0.5))  # two streams add their gradients (Wang et al., 2016)
            x = self.activation(norm(layer(x, noise)))
        for_advantage, for_value = x.chunk(2, dim=1) if self.value else (x, x)
        outputs: Tensor = self.advantage(for_advantage, noise).unflatten(1, (-1, self.returns.atoms))
        if self.value:
            outputs = outputs - outputs.mean(dim=1, keepdim=True) + self.value(for_value, noise)[:, None]
        return outputs

    def for_choosing(self, x: Tensor, noise: Noise) -> Tensor:
        """Returns outputs that rank the actions as `forward`'s do. The value stream adds the same to each of them."""
        if not self._skips_value:
            return self.forward(x, noise)
        *earlier, last = self.hidden
        for layer in earlier:
            x = self.activation(layer(x, None))
        assert isinstance(last, NoisyLinear)
        assert isinstance(last.mean, HiddenLinear)
        x = self.activation(last.mean.first_outputs(x, self.advantage.sizes[0]))
        return self.advantage.forward(x, None)[:, :, None]


class QNetwork(nn.Module):
    """An encoder followed by a Q head."""

    def __init__(self, encoder: Encoder, actions: int, config: QConfig) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = QHead(encoder.size, actions, config)

    def forward(self, obs: TensorDict) -> Tensor:
        """Returns the outputs for learning, with fresh noise in any noisy layers: [B, actions, atoms]."""
        return self.head.forward(self.encoder(obs), torch.randn_like)


class QPolicy(Policy):
    """The epsilon-greedy policy of a Q-network. It respects the action mask."""

    capturable = True

    def __init__(self, spec: Spec, config: QConfig, encoder: Encoder) -> None:
        super().__init__()
        self.actions = ActionIndex(spec)
        self.network = QNetwork(encoder, self.actions.count, config)
        self.epsilon = ScheduledValue(config.epsilon)

    @property
    def encoder(self) -> Encoder:  # type: ignore[override]
        return self.network.encoder

    def act(self, obs: TensorDict, state: TensorDict, explore: Explore | None) -> ActResult:
        head, noise = self.network.head, partial(normal_like, explore=explore) if explore else None
        allowed = self.actions.allowed(obs)
        index = head.returns.best(head.for_choosing(self.encoder.perceive(obs, explore), noise), allowed)
        if explore:
            is_random = uniform_like(index, explore) < self.epsilon(explore)
            if allowed is None:
                sample = (uniform_like(index, explore) * self.actions.count).long().clamp(max=self.actions.count - 1)
            else:
                sample = (allowed + uniform_like(allowed, explore)).argmax(dim=1)
            index = sample.where(is_random, index)
        return self.actions.to_env(index), state
