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
    """The settings of a deterministic policy's exploration noise."""

    noise: Literal["gaussian", "ou"] = "gaussian"
    """The kind of exploration noise: gaussian is independent at each step, and ou (Ornstein-Uhlenbeck) is correlated
    over time."""
    noise_std: NonNegative = 0.3
    """The standard deviation of the exploration noise (for ou, of each step's increment), for actions scaled to [-1,
    1]. Raise it to explore more."""
    ou_theta: UnitInterval = 0.15
    """Ornstein-Uhlenbeck noise's theta: the fraction of the noise that decays at each step."""


class DeterministicHead(nn.Module):
    """The layers from the encoder's features to a deterministic action."""

    def __init__(self, encoder: Encoder, actions: int, config: ActorCriticNetworkConfig) -> None:
        super().__init__()
        self.trunk = Trunk(encoder, config.image_features)
        self.layers = MLP(self.trunk.size, actions, config)
        self._clips = config.squash == "clip"

    def forward(self, features: Tensor) -> Tensor:
        """Returns actions in [-1, 1]: [B, actions]."""
        output = self.layers.forward(self.trunk.forward(features))
        action = output.tanh()
        # Clipping uses tanh's gradient, because its own is zero there and would leave an action on its bound for ever.
        return action + (output.clamp(-1, 1) - action).detach() if self._clips else action


class DeterministicPolicy(Policy):
    """The policy of DDPG and TD3, which explores with Gaussian or Ornstein-Uhlenbeck noise."""

    capturable = True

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
