"""MLPs, and the critics that are built from them."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from volery.common.settings import PositiveCount
from volery.common.spec import Spec
from volery.learner.backend.parameters import FusableMLP
from volery.learner.batch import TensorDict
from volery.learner.networks.encoders import Encoder, EncoderConfig, Trunk
from volery.learner.networks.layers import HiddenLinear, LayerNorm, OutputLinear
from volery.learner.networks.privileged import PrivilegedFeatures

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "swish": nn.SiLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
}


class NetworkConfig(EncoderConfig):
    """The settings of the hidden layers that follow the encoder."""

    policy_settings: ClassVar[Collection[str]] = "depth", "width", "activation", "layer_norm"

    depth: Annotated[PositiveCount, Field(le=64)] = 2
    """The number of hidden layers in each network, after the encoder."""
    width: Annotated[PositiveCount, Field(le=16_384)] = 256
    """Units in each hidden layer. Raise it for harder tasks, or lower it for faster updates."""
    activation: Literal["relu", "swish", "tanh", "elu", "gelu"] = "relu"
    """The activation function of the hidden layers."""
    layer_norm: bool = False
    """Apply layer normalisation before each hidden layer's activation. Try it if values diverge."""


class ActorCriticNetworkConfig(NetworkConfig):
    """The network settings of algorithms whose policy outputs actions or a distribution over them."""

    policy_settings: ClassVar[Collection[str]] = "image_features", "squash"

    image_features: Annotated[PositiveCount, Field(ge=2, le=16_384)] = 50
    """The number of features that each image's encoding is projected to before the hidden layers (DrQ's feature
    dimension)."""
    squash: Literal["tanh", "clip"] = "tanh"
    """How the policy's output is kept within the bounds of continuous actions. --init-from takes this from its
    source."""


class MLP(FusableMLP):
    """A multi-layer perceptron, or an ensemble of `members` of them."""

    def __init__(self, inputs: int, outputs: int, config: NetworkConfig, members: int | None = None) -> None:
        super().__init__()
        widths = [inputs] + [config.width] * (config.depth - 1)
        self.hidden = nn.ModuleList(HiddenLinear(width, config.width, members) for width in widths)
        self.norms = nn.ModuleList(LayerNorm(config.width, members) for _ in widths if config.layer_norm)
        self.activation = ACTIVATIONS[config.activation]()
        self.output = OutputLinear(config.width, outputs, members)
        self.activation_name = config.activation

    def weights_and_biases(self) -> list[nn.Parameter]:
        return [*self.hidden.parameters(), *self.output.parameters()]

    def gains_and_shifts(self) -> list[nn.Parameter]:
        return list(self.norms.parameters())

    def forward(self, x: Tensor) -> Tensor:
        """Maps [B, inputs] to [B, outputs], or with `members` to [members, B, outputs]."""
        if self.fused:
            return self.fused(x)
        for depth, layer in enumerate(self.hidden):
            x = self.activation(self.norms[depth](layer(x)) if self.norms else layer(x))
        return self.output.forward(x)


class Critics(nn.Module):
    """An ensemble of `count` Q-functions for continuous actions, or without `takes_action` of state values."""

    def __init__(
        self,
        spec: Spec,
        encoder: Encoder,
        config: ActorCriticNetworkConfig,
        count: int,
        atoms: int = 1,
        takes_action: bool = True,
    ) -> None:
        super().__init__()
        self.trunk = Trunk(encoder, config.image_features)
        self.privileged = PrivilegedFeatures(spec, config, config.image_features)
        inputs = self.trunk.size + takes_action * spec.action.size + self.privileged.size
        self.layers = MLP(inputs, atoms, config, members=count)

    def forward(self, features: Tensor, action: Tensor | None, obs: TensorDict) -> Tensor:
        """Maps features, [B, features], and actions in [-1, 1], [B, actions], to values, [critics, B].

        With more than one atom, it returns logits: [critics, B, atoms]. Only the privileged parts of `obs` are read.
        """
        inputs = self.trunk.forward(features)
        inputs = inputs if action is None else torch.cat([inputs, action], dim=1)
        values: Tensor = self.layers(self.privileged.forward(inputs, obs))
        return values.squeeze(-1)
