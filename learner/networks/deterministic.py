"""A deterministic policy, which explores by adding noise."""

from typing import Literal

import torch
from torch import nn

from volery.common.agent import Explore
from volery.common.settings import NonNegative, Share
from volery.common.spec import Spec
from volery.learner.batch import Tree
from volery.learner.networks.encoders import VectorEncoder
from volery.learner.networks.mlp import MLP, NetworkConfig
from volery.learner.networks.policy import Act, ActionScale, Policy, normal_like


class DeterministicPolicyConfig(NetworkConfig):
    noise: Literal["gaussian", "ou"] = "gaussian"
    """Exploration noise: drawn afresh at each step, or Ornstein-Uhlenbeck, which drifts."""
    noise_std: NonNegative = 0.1
    """Its standard deviation (for ou, that of each step's kick), where the action range is [-1, 1]."""
    ou_theta: Share = 0.15
    """The share of ou noise that fades at each step."""


class DeterministicPolicy(Policy):
    def __init__(self, spec: Spec, config: DeterministicPolicyConfig) -> None:
        super().__init__()
        self.encoder = VectorEncoder(spec, config.normalize_observations)
        self.actions = ActionScale(spec.action)
        self.head = nn.Sequential(MLP(self.encoder.size, self.actions.size, config), nn.Tanh())
        self._noise_std = config.noise_std
        self._persistence = 1 - config.ou_theta if config.noise == "ou" else 0.0

    def initial_state(self, count: int) -> Tree:
        return {"noise": torch.zeros(count, self.actions.size)}

    def act(self, obs: Tree, state: Tree, explore: Explore | None) -> Act:
        action = self.head(self.encoder(obs))
        if explore:
            state = {"noise": self._persistence * state["noise"] + self._noise_std * normal_like(action, explore)}
            action = action + state["noise"]
        return Act(self.actions.to_env(action), state)
