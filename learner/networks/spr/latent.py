"""SPR's latent, which is a feature map [B, C, H, W] or a flat vector, and the models that predict the next one."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from volery.common.spec import Spec
from volery.learner.batch import TensorDict
from volery.learner.networks.encoders import Encoder, EncoderConfig, flatten_features
from volery.learner.networks.images import ResidualBlock
from volery.learner.networks.layers import Conv, GroupNorm, HiddenLinear
from volery.learner.networks.spr.config import SPRVariantConfig


def min_max(features: Tensor) -> Tensor:
    low, high = features.amin(dim=1, keepdim=True), features.amax(dim=1, keepdim=True)
    return (features - low) / (high - low + 1e-5)


def layer_norm(features: Tensor) -> Tensor:
    return functional.layer_norm(features, features.shape[1:])


RESCALINGS: dict[str, Callable[[Tensor], Tensor]] = {"min-max": min_max, "layer-norm": layer_norm, "none": lambda x: x}
"""Each rescales over all of one sample's values, [B, size]."""


class LatentEncoder(Encoder):
    """An encoder that returns SPR's rescaled latent, flattened. `shape` is its shape before flattening."""

    def __init__(self, spec: Spec, config: EncoderConfig, variants: SPRVariantConfig) -> None:
        super().__init__(spec, config, variants.dropout)
        self.flatten = HiddenLinear(self.size, variants.latent_size) if variants.latent_size else nn.Identity()
        self.size = variants.latent_size or self.size
        self.shape = (self.size,) if variants.latent_size else self.image_shapes[0]
        self._rescale = RESCALINGS[variants.rescale]

    def forward(self, obs: TensorDict) -> Tensor:
        return self._rescale(self.flatten(super().forward(obs)))


_NORMS: dict[str, Callable[[int], nn.Module]] = {
    "batch": partial(nn.BatchNorm2d, track_running_stats=False),  # the model only ever runs on batches
    "group": GroupNorm,
    "none": nn.Identity,
}


class ConvTransition(nn.Module):
    """The paper's transition model: convolutions over the latent's feature map and the action."""

    def __init__(self, shape: tuple[int, ...], actions: int, variants: SPRVariantConfig) -> None:
        super().__init__()
        channels, *self._map_size = shape
        conv, norm = (
            partial(Conv, outputs=channels, kernel=3, padding=1),
            partial(_NORMS[variants.transition_norm], channels),
        )
        blocks = (
            ResidualBlock(conv(channels), nn.ReLU(), norm(), conv(channels)) for _ in range(variants.transition_blocks)
        )
        self.layers = nn.Sequential(conv(channels + actions), nn.ReLU(inplace=True), norm(), *blocks, conv(channels))
        self._residual = variants.transition_residual

    def forward(self, latent: Tensor, action: Tensor) -> Tensor:
        """The one-hot action is appended as one constant plane for each action."""
        features = latent.view(len(latent), *self._map_size, -1)
        planes = action[:, None, None].expand(-1, *self._map_size, -1)
        output = flatten_features(self.layers(torch.cat([features, planes], dim=-1).movedim(-1, 1)))
        return (output + latent if self._residual else output).relu()


class GRUTransition(nn.Module):
    """A transition model for flat latents: a GRU cell with the action as its input and the latent as its state."""

    def __init__(self, shape: tuple[int, ...], actions: int, variants: SPRVariantConfig) -> None:
        super().__init__()
        self.cell = nn.GRUCell(actions, shape[0])

    def forward(self, latent: Tensor, action: Tensor) -> Tensor:
        return self.cell.forward(action.float(), latent.float()).to(latent.dtype)


_TRANSITIONS = {"conv": ConvTransition, "gru": GRUTransition}


class TransitionModel(nn.Module):
    """Predicts future latents by applying the configured transition once for each action."""

    def __init__(self, encoder: LatentEncoder, actions: int, jumps: int, variants: SPRVariantConfig) -> None:
        super().__init__()
        self.transition = _TRANSITIONS[variants.transition](encoder.shape, actions, variants) if jumps else None
        self._actions = actions
        self._rescale = RESCALINGS[variants.rescale]

    def forward(self, latent: Tensor, actions: Tensor) -> Tensor:
        """Returns the latent after each of the actions, [jumps, B], as [jumps, B, size]. Without jumps, `latent`."""
        if self.transition is None:
            return latent[None]
        latents = [latent]
        for one_hot in actions[..., None] == torch.arange(self._actions, device=actions.device):
            latents.append(self._rescale(self.transition(latents[-1], one_hot.to(latent.dtype))))
        return torch.stack(latents[1:])
