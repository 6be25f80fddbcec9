"""Encoders, which turn observations into features, and their settings."""

import math
from typing import Annotated, ClassVar, Self

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor, nn

from volery.common.agent import Explore
from volery.common.errors import UserError
from volery.common.image import IMAGE_HELP
from volery.common.settings import FromJson, Settings
from volery.common.spec import ArraySpec, Spec, keys_to_columns
from volery.common.user_code import import_path_of
from volery.learner.augment.config import RECIPES, AugmentList
from volery.learner.augment.fast import as_floats
from volery.learner.augment.pipeline import Augmentation
from volery.learner.batch import Batch, TensorDict
from volery.learner.networks.custom import build_network
from volery.learner.networks.images import ARCHITECTURES, ConvArchitecture, EncoderName
from volery.learner.networks.layers import Conv, HiddenLinear, LayerNorm
from volery.learner.networks.scaling import ContrastStretch, RunningNormalizer

_WIDE_DTYPES = torch.float64, torch.int64, torch.int32, torch.uint64, torch.uint32
_MAX_ROUNDING_ERROR = 0.25  # as a fraction of a feature's standard deviation

Moments = tuple[Tensor, Tensor]
"""Means and standard deviations."""


class OneHot(nn.Module):
    """One-hot encodes each element of a discrete array."""

    positions: Tensor
    values: Tensor

    def __init__(self, field: ArraySpec) -> None:
        super().__init__()
        self._size = field.size
        ranges = [torch.arange(int(low), int(high) + 1) for low, high in zip(field.low, field.high, strict=True)]
        positions = torch.cat([torch.full_like(values, position) for position, values in enumerate(ranges)])
        self.register_buffer("positions", positions, persistent=False)
        self.register_buffer("values", torch.cat(ranges), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Takes [B, stack × size], and returns the concatenated one-hot vectors."""
        return (x.view(x.shape[0], -1, self._size)[..., self.positions] == self.values).flatten(1).float()


class ToFloat(nn.Module):
    """Converts to floats. Bytes are scaled to [0, 1]; other numbers keep their value, in float64 if they need it."""

    def forward(self, x: Tensor) -> Tensor:
        return as_floats(x, torch.float64 if x.dtype in _WIDE_DTYPES else torch.float32)


class PerKeyEncoderConfig(Settings):
    """The settings that `per_key` can override for one image."""

    encoder: EncoderName | None = None
    augment: AugmentList | None = None


class EncoderConfig(Settings):
    """The settings of observation encoding and image augmentation, which every algorithm has."""

    usual_encoder: ClassVar[EncoderName] = "nature"
    usual_augment: ClassVar[str] = "drq"
    made_for_images: ClassVar[bool] = False

    normalize_observations: bool = True
    """Standardise observations by the running mean and variance of the training batches, and stretch dim images to full
    contrast."""
    encoder: EncoderName = "auto"
    """The convolutional network that encodes each image. auto means nature (drq for drqv2), or simple if the image is
    too small for that."""
    augment: AugmentList | None = None
    """Image augmentation: operations or recipes separated by commas, JSON to give them arguments, or none. The default
    is shift; spr adds intensity, and on-policy algorithms use none."""
    augment_targets: bool = True
    """Also augment the observations that learning targets are computed from."""
    augment_acting: bool = False
    """Also augment the observations that actors see while they explore."""
    per_key: Annotated[dict[str, PerKeyEncoderConfig], FromJson] = Field(default_factory=dict)
    """A different encoder or augment for individual images, by their key in the observation. A table, or JSON."""
    network: Annotated[str, BeforeValidator(import_path_of)] | None = None
    """Your own network from observations to features, as module:Class. It replaces the built-in encoders."""

    def privileged_columns(self, spec: Spec) -> list[str]:
        """The parts of the observation that only the critics see."""
        return []

    def policy_spec(self, spec: Spec) -> Spec:
        return spec.without(self.privileged_columns(spec))

    def augmentation(self, spec: Spec) -> Augmentation:
        spec = self.policy_spec(spec)
        default = RECIPES[self.usual_augment] if spec.images else []
        entries = default if self.augment is None else self.augment
        per_image = {name: image.augment for name, image in self._per_image(spec).items() if image.augment is not None}
        return Augmentation(spec, entries, self.augment_targets, self.augment_acting, per_image)

    def encoder_name(self, spec: Spec, name: str, shape: tuple[int, ...]) -> EncoderName:
        encoder = self._per_image(spec).get(name, self).encoder or self.encoder
        choices: tuple[EncoderName, ...] = (self.usual_encoder, "simple") if encoder == "auto" else (encoder,)
        for choice in choices:
            if min(shape[1:]) >= (min_side := ARCHITECTURES[choice].min_side):
                return choice
        raise UserError(
            f"the {choice} encoder needs images of at least {min_side}x{min_side}, but {name} reaches it as "
            f"{shape[1]}x{shape[2]}.\nEnlarge it with --pixels.size, or choose another --algo.encoder."
        )

    def check_observation(self, spec: Spec) -> None:
        if self.encoder != "auto" and not spec.images:
            raise UserError(
                f"algo.encoder is {self.encoder} (set by you or a preset), but the observations hold no image.\n"
                f"{IMAGE_HELP}"
            )

    def _per_image(self, spec: Spec) -> dict[str, PerKeyEncoderConfig]:
        return keys_to_columns(self.per_key, spec.images, "algo.per_key")


def flatten_features(features: Tensor) -> Tensor:
    """Flattens a feature map, [B, C, H, W], in channels-last order, as it lies in memory. Flat ones are unchanged."""
    return features.movedim(1, -1).flatten(1)


class ImageEncoder(nn.Module):
    """The convolutional network for one image of the observation, with optional contrast stretching."""

    def __init__(self, architecture: ConvArchitecture, shape: tuple[int, ...], dropout: float, stretch: bool) -> None:
        super().__init__()
        self.contrast = ContrastStretch() if stretch else None
        self.layers = architecture.build(shape[0], dropout)
        with torch.no_grad():
            self.shape = tuple(self(torch.zeros(1, *shape)).shape[1:])

    def forward(self, images: Tensor) -> Tensor:
        first = next(layer for layer in self.layers.modules() if isinstance(layer, Conv))
        images = images.flatten(1, -3).contiguous(memory_format=torch.channels_last)
        images = self.contrast(images) if self.contrast else images
        features: Tensor = self.layers(as_floats(images, first.operands()[0].dtype))
        return features


class Encoder(nn.Module):
    """Turns any observation into features, [B, size]: its flattened vector parts, and then each image's features.

    It leaves out the privileged parts. With `algo.network`, the features are that network's output, and all
    of them count as the vector part.
    """

    def __init__(self, spec: Spec, config: EncoderConfig, dropout: float = 0.0) -> None:
        super().__init__()
        spec = config.policy_spec(spec)
        self.augment = config.augmentation(spec)
        vectors = {name: leaf for name, leaf in spec.observation.items() if not leaf.picture}
        self._names, self._stack = list(vectors), spec.stack
        self.leaves = nn.ModuleList(OneHot(leaf) if leaf.discrete else ToFloat() for leaf in vectors.values())
        example = {name: torch.from_numpy(leaf.zeros(spec.stack))[None] for name, leaf in vectors.items()}
        self._sizes = [part.shape[1] for part in self._vectors(example)]
        self.vector_size = sum(self._sizes)
        self.normalizer = RunningNormalizer(self.vector_size) if vectors and config.normalize_observations else None
        self.images, self.network = nn.ModuleList(), None
        if config.network:
            shapes = dict(zip(self._names, zip(self._sizes), strict=True)) | self.augment.shapes
            zeros = {name: torch.zeros(2, *shape) for name, shape in shapes.items()}
            self.network, self.vector_size = build_network(config.network, config, zeros)
        else:
            for name, shape in self.augment.shapes.items():
                architecture = ARCHITECTURES[config.encoder_name(spec, name, shape)]
                self.images.append(ImageEncoder(architecture, shape, dropout, config.normalize_observations))
        self.image_shapes = [image.shape for image in self.images if isinstance(image, ImageEncoder)]
        self.size = self.vector_size + sum(map(math.prod, self.image_shapes))

    @classmethod
    def empty(cls) -> Self:
        """Returns an encoder of nothing, for a policy that reads the raw observations itself."""
        return cls(Spec(observation={}, action=ArraySpec(dtype="float32"), action_space=""), EncoderConfig())

    def observe(self, obs: TensorDict) -> None:
        """Updates the running statistics that normalise observations."""
        if self.normalizer:
            self.normalizer.observe(self._concat_vectors({name: self._newest(obs[name]) for name in self._names}))
        for name, image in zip(self.augment.shapes, self.images, strict=False):
            if isinstance(image.contrast, ContrastStretch):
                image.contrast.observe(obs[name])

    def statistics(self) -> dict[str, Moments]:
        """Returns the mean and standard deviation of each vector part's features, if they are standardised."""
        if self.normalizer is None:
            return {}
        means, stds = (moment.split(self._sizes) for moment in (self.normalizer.mean, self.normalizer.variance.sqrt()))
        return dict(zip(self._names, zip(means, stds, strict=True), strict=True))

    def count_observed(self) -> float:
        """Returns a count that rises with each call of `observe`, if there are statistics to keep."""
        return sum(
            float(part.count) for part in self.modules() if isinstance(part, RunningNormalizer | ContrastStretch)
        )

    def blurs(self, obs: TensorDict, dtype: torch.dtype) -> bool:
        """Whether rounding to `dtype` would hide the differences in this batch, as for raw values of 1000 ± 1."""
        if self.normalizer or not self._names:
            return False
        exact = self._concat_vectors(obs).float()
        error, std = (x.std(dim=0, correction=0) for x in (exact.to(dtype).float() - exact, exact))
        return bool((error > _MAX_ROUNDING_ERROR * std).any())

    def forward(self, obs: TensorDict) -> Tensor:
        """The images must already have been through one of the methods of `augment`."""
        parts = [self._concat_vectors(obs)] if self._names else []
        parts = [self.normalizer(part) if self.normalizer else part.float() for part in parts]
        if self.network is not None:
            inputs = dict(zip(self._names, parts[0].split(self._sizes, dim=1), strict=True)) if parts else {}
            parts = [self.network(inputs | {name: as_floats(obs[name].flatten(1, -3)) for name in self.augment.shapes})]
        else:
            parts += [
                flatten_features(image(obs[name])) for name, image in zip(self.augment.shapes, self.images, strict=True)
            ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    @torch.no_grad()
    def frozen(self, obs: TensorDict) -> Tensor:
        """Returns the features without a gradient, for a loss that must not train the encoder."""
        return self.forward(obs)

    def encode_once(self, batch: Batch) -> Tensor:
        """Encodes `batch.obs` with a gradient, and leaves the features in the batch for `reuse`."""
        features = self.forward(batch.obs)
        batch.features = features.detach()
        return features

    def reuse(self, batch: Batch) -> Tensor:
        """Like `frozen`, but takes the features from before the critics' step if there are any, as DrQ-v2 does."""
        return self.frozen(batch.obs) if batch.features is None else batch.features

    def perceive(self, obs: TensorDict, explore: Explore | None) -> Tensor:
        """Returns the features for acting, from observations that have not been augmented yet."""
        return self.forward(self.augment.for_acting(obs, explore))

    def _newest(self, stack: Tensor) -> Tensor:
        """Replaces every frame with the newest, so that the zeros that pad a stack stay out of the statistics."""
        return stack if self._stack == 1 else stack[:, -1:].expand_as(stack)

    def _vectors(self, obs: TensorDict) -> list[Tensor]:
        # Uses shape[0], because len() would fix the batch size of an export.
        values = (obs[name].reshape(obs[name].shape[0], -1) for name in self._names)
        return [leaf(value) for leaf, value in zip(self.leaves, values, strict=True)]

    def _concat_vectors(self, obs: TensorDict) -> Tensor:
        parts = self._vectors(obs)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class Trunk(nn.Module):
    """Projects each image's many features to a few, so that they do not drown out the vectors and the action.

    From Yarats et al., 2019. Without images it does nothing.
    """

    def __init__(self, encoder: Encoder, width: int) -> None:
        super().__init__()
        self._sizes = [encoder.vector_size, *map(math.prod, encoder.image_shapes)]
        self.images = nn.ModuleList(
            nn.Sequential(HiddenLinear(size, width), LayerNorm(width), nn.Tanh()) for size in self._sizes[1:]
        )
        self.size = encoder.vector_size + width * len(self.images)

    def forward(self, features: Tensor) -> Tensor:
        if not self.images:
            return features
        vectors, *images = features.split(self._sizes, dim=1)
        projected = [layers(image) for layers, image in zip(self.images, images, strict=True)]
        return torch.cat([vectors, *projected], dim=1).float()
