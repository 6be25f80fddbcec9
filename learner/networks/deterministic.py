"""A deterministic policy, which explores by adding noise."""

from typing import Literal

import torch
from torch import Tensor, nn

from volery.common.agent import Explore
from volery.common.settings import NonNegative, UnitInterval
from volery.common.spec import Spec
from volery.learner.batch import TensorDict
from volery.learner.networks.actions import ActionScale
from volery.learner.networks.encoders import Encoder, Trunk
from volery.learner.networks.mlp import MLP, ActorCriticNetworkConfig
from volery.learner.networks.policy import ActResult, Policy, normal_like


class DeterministicPolicyConfig(ActorCriticNetworkConfig):
    noise: Literal["gaussian", "ou"] = "gaussian"
    """Exploration noise: drawn afresh at each step, or Ornstein-Uhlenbeck, which drifts."""
    noise_std: NonNegative = 0.3
    """Its standard deviation (for ou, that of each step's kick), where the action range is [-1, 1]."""
    ou_theta: UnitInterval = 0.15
    """The share of ou noise that fades at each step."""


class DeterministicHead(nn.Module):
    def __init__(self, encoder: Encoder, actions: int, config: ActorCriticNetworkConfig) -> None:
        super().__init__()
        self.trunk = Trunk(encoder, config.image_features)
        self.layers = MLP(self.trunk.size, actions, config)
        self._clips = config.squash == "clip"

    def forward(self, features: Tensor) -> Tensor:
        """[B, actions], in [-1, 1]."""
        output = self.layers.forward(self.trunk.forward(features))
        action = output.tanh()
        # A clip takes the gradient of tanh, as its own would leave an action on its bound for ever.
        return action + (output.clamp(-1, 1) - action).detach() if self._clips else action


class DeterministicPolicy(Policy):
    def __init__(self, spec: Spec, config: DeterministicPolicyConfig) -> None:
        super().__init__()
        self.encoder = Encoder(spec, config)
        self.actions = ActionScale(spec)
        self.head = DeterministicHead(self.encoder, self.actions.size, config)
        self._noise_std = config.noise_std
        self._persistence = 1 - config.ou_theta if config.noise == "ou" else 0.0

    def initial_state(self, count: int) -> TensorDict:
        return {"noise": torch.zeros(count, self.actions.size)}

    def act(self, obs: TensorDict, state: TensorDict, explore: Explore | None) -> ActResult:
        action = self.head(self.encoder.perceive(obs, explore))
        if explore:
            state = {"noise": self._persistence * state["noise"] + self._noise_std * normal_like(action, explore)}
            action = action + state["noise"]
        return self.actions.to_env(action), state
