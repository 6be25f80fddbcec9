"""The policy of the algorithms that train on an action's log-probability: PPO, APPO, REINFORCE and cloning."""

import math

import torch
from torch import Tensor

from volery.common.agent import Explore
from volery.common.settings import Positive, with_defaults
from volery.common.spec import ArraySpec, Spec
from volery.learner.batch import TensorDict
from volery.learner.networks.actions import allowed_choices
from volery.learner.networks.distributions import DiagGaussian, MultiCategorical
from volery.learner.networks.encoders import Encoder, Trunk
from volery.learner.networks.layers import LSTM, initialize_orthogonally
from volery.learner.networks.mlp import MLP, ActorCriticNetworkConfig
from volery.learner.networks.policy import ActResult, Policy

CHOICE, LOG_PROB, MEMORY = "choice", "log_prob", "memory"
"""The columns added to each step: the action in the network's terms, its log-probability, and the LSTM state before
it."""


@with_defaults(squash="clip")
class StochasticConfig(ActorCriticNetworkConfig):
    """The settings of a `StochasticPolicy`."""

    initial_std: Positive = 0.6
    """The initial standard deviation of continuous actions, for actions scaled to [-1, 1]. Raise it to explore more."""


def make_head(inputs: int, outputs: int, config: ActorCriticNetworkConfig, zeroed_outputs: int = 0) -> MLP:
    """Builds an MLP whose first `zeroed_outputs` start at zero, so a new policy prefers no action.

    See Andrychowicz et al., 2021. The first rollout's stored probabilities then stay valid, whatever its observation
    statistics turn out to be.
    """
    layers = initialize_orthogonally(MLP(inputs, outputs, config))
    with torch.no_grad():
        for parameter in layers.hidden.parameters():
            parameter.mul_(math.sqrt(2))
        layers.output.weight[:zeroed_outputs] = 0
    return layers


class StochasticPolicy(Policy):
    """A Gaussian or categorical policy, with an optional LSTM."""

    capturable = True

    def __init__(self, spec: Spec, config: StochasticConfig, memory: int = 0, values: int = 0) -> None:
        """`memory` is the LSTM's size. `values` is the number of extra outputs for a critic that shares every layer."""
        super().__init__()
        self.encoder = Encoder(spec, config)
        self.trunk = Trunk(self.encoder, config.image_features)
        self.memory = LSTM(self.trunk.size, memory) if memory else None
        self.size = self.trunk.size + memory
        self.actions = (
            MultiCategorical(spec)
            if spec.action.discrete
            else DiagGaussian(spec, config.initial_std, config.squash == "tanh")
        )
        self.head = make_head(self.size, self.actions.outputs + values, config, self.actions.outputs)
        self._spec = spec

    @staticmethod
    def extras(spec: Spec, memory: int = 0) -> dict[str, ArraySpec]:
        choice = ArraySpec(shape=(spec.action.size,), dtype="int64" if spec.action.discrete else "float32")
        state = {MEMORY: ArraySpec(shape=(2 * memory,), dtype="float32")} if memory else {}
        return {CHOICE: choice, LOG_PROB: ArraySpec(dtype="float32")} | state

    def initial_state(self, count: int) -> TensorDict:
        return {MEMORY: torch.zeros(count, 2 * self.memory.units)} if self.memory else {}

    def act(self, obs: TensorDict, state: TensorDict, explore: Explore | None) -> ActResult:
        features, next_state = self.step(self.encoder.perceive(obs, explore), state)
        distribution = self.distribution(self.head(features), obs)
        choice = self.actions.choose(distribution, explore)
        extras = {CHOICE: choice, LOG_PROB: self.actions.log_prob(distribution, choice)} | state if explore else {}
        return self.actions.to_env(choice), next_state, extras

    def step(self, encoded: Tensor, state: TensorDict) -> tuple[Tensor, TensorDict]:
        """Returns the features that the head reads, [B, size], and the next state."""
        x = self.trunk.forward(encoded).float()
        if self.memory is None:
            return x, {}
        memory_state = self.memory.forward(x, state[MEMORY])
        return torch.cat([x, memory_state[:, : self.memory.units]], dim=1), {MEMORY: memory_state}

    def step_through(self, encoded: Tensor, columns: TensorDict, length: int) -> tuple[Tensor, TensorDict]:
        """Like `step`, for a rollout's rows. The LSTM carries its own state through each `length` rows in turn."""
        if self.memory is None:
            return self.step(encoded, {})
        x = self.trunk.forward(encoded).float()
        inputs = x, columns[MEMORY], columns["continues"].roll(1)
        states = self.memory.unroll(*(each.unflatten(0, (-1, length)).transpose(0, 1) for each in inputs))
        states = states.transpose(0, 1).flatten(0, 1)
        return torch.cat([x, states[:, : self.memory.units]], dim=1), {MEMORY: states}

    def unroll(self, obs: TensorDict, stored: Tensor | None = None, follows: Tensor | None = None) -> Tensor:
        """Returns the head's features for whole sequences: [L × N, size]. `stored` and `follows` are [L, N, ...]."""
        x = self.trunk.forward(self.encoder(obs)).float()
        if self.memory is None or stored is None or follows is None:
            return x
        states = self.memory.unroll(x.unflatten(0, follows.shape), stored, follows).flatten(0, 1)
        return torch.cat([x, states[:, : self.memory.units]], dim=1)

    def distribution(self, outputs: Tensor, obs: TensorDict) -> Tensor:
        return self.actions.parameters_of(outputs[:, : self.actions.outputs], allowed_choices(self._spec, obs))

    def log_density(self, obs: TensorDict, action: Tensor) -> Tensor:
        """Returns the log-density, [B], of actions in the environment's units."""
        return self.actions.log_prob(
            self.distribution(self.head(self.unroll(obs)), obs), self.actions.to_choice(action)
        )
