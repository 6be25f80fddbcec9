"""A Gaussian policy squashed by tanh."""

import torch
from torch import Tensor, nn

from volery.common.agent import Explore
from volery.common.spec import Spec
from volery.learner.batch import TensorDict
from volery.learner.losses.policy import squashed_gaussian
from volery.learner.networks.actions import ActionScale
from volery.learner.networks.encoders import Encoder, Trunk
from volery.learner.networks.mlp import MLP, ActorCriticNetworkConfig
from volery.learner.networks.policy import ActResult, Policy, normal_like

_MIN_LOG_STD, _MAX_LOG_STD = -5.0, 2.0
_NEARLY_ONE = 0.999  # atanh is infinite for an action exactly on its bound


class GaussianHead(nn.Module):
    """The layers from the encoder's features to a Gaussian over actions, before tanh squashes it."""

    def __init__(
        self, encoder: Encoder, actions: int, config: ActorCriticNetworkConfig, state_independent_std: bool
    ) -> None:
        super().__init__()
        self.trunk = Trunk(encoder, config.image_features)
        self.layers = MLP(self.trunk.size, actions if state_independent_std else 2 * actions, config)
        self.raw_log_std = nn.Parameter(torch.zeros(actions)) if state_independent_std else None
        self._clips = config.squash == "clip"

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean and log standard deviation before the squashing, each [B, actions]."""
        output = self.layers(self.trunk.forward(features))
        if self.raw_log_std is None:
            mean, raw_log_std = output.chunk(2, dim=1)
        else:
            mean, raw_log_std = output, self.raw_log_std.expand_as(output)
        if self._clips:  # the output is the action itself, so undo the tanh that follows
            mean = mean + (mean.clamp(-_NEARLY_ONE, _NEARLY_ONE).atanh() - mean).detach()
        # Bounded smoothly, as a clamp would stop the gradient. sigmoid(2x) is (tanh(x) + 1) / 2.
        return mean, _MIN_LOG_STD + (_MAX_LOG_STD - _MIN_LOG_STD) * (2 * raw_log_std).sigmoid()

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a reparameterised action in [-1, 1], [B, actions], and its log-density, [B]."""
        mean, log_std = self(features)
        return squashed_gaussian(mean, log_std, torch.randn_like(mean))


class GaussianPolicy(Policy):
    """SAC's policy. It explores by sampling, and otherwise takes the squashed mean."""

    capturable = True

    def __init__(self, spec: Spec, config: ActorCriticNetworkConfig, state_independent_std: bool) -> None:
        super().__init__()
        self.encoder = Encoder(spec, config)
        self.actions = ActionScale(spec)
        self.head = GaussianHead(self.encoder, self.actions.size, config, state_independent_std)

    def log_density(self, obs: TensorDict, action: Tensor) -> Tensor:
        mean, log_std = self.head(self.encoder(obs))
        unsquashed = self.actions.to_unit(action).clamp(-_NEARLY_ONE, _NEARLY_ONE).atanh()
        return squashed_gaussian(mean, log_std, (unsquashed - mean) / log_std.exp())[1]

    def act(self, obs: TensorDict, state: TensorDict, explore: Explore | None) -> ActResult:
        mean, log_std = self.head(self.encoder.perceive(obs, explore))
        unsquashed = mean + log_std.exp() * normal_like(mean, explore) if explore else mean
        return self.actions.to_env(unsquashed.tanh()), state
