"""CycleGAN (Zhu et al., 2017) and pix2pix (Isola et al., 2017), as algorithms that the trainer runs.

A batch's observation is a picture of the source, and its action one of the target.
"""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from volery.common.agent import Explore
from volery.common.image import ImageSpec
from volery.common.metrics import Metric
from volery.common.settings import Count, NonNegative, Positive, without_settings
from volery.common.spec import ArraySpec, Spec
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms.base import Algorithm
from volery.learner.backend.backend import Backend
from volery.learner.backend.optimizer import Optimizer
from volery.learner.batch import Batch, TensorDict, Update, UpdateStep
from volery.learner.networks.encoders import Encoder
from volery.learner.networks.policy import ActResult, Policy
from volery.learner.translation.losses import (
    ImagePool,
    cross_entropy,
    foreground,
    least_squares,
    masked_distance,
    mean_distance,
    overlap_distance,
)
from volery.learner.translation.networks import LocalGenerator, PatchDiscriminator, ResNetGenerator, UNetGenerator

Sides = tuple[Tensor, Tensor]
"""Images with the source's look, and with the target's."""
WeightedLosses = dict[str, tuple[float, Tensor | int]]

_BETAS = 0.5, 0.999
_GAN_METRICS = (
    Metric("generator_loss", "", "A translator's adversarial loss on the latest batch", "train/generator_loss"),
    Metric("patch_loss", "", "The loss of a translator's discriminators on the latest batch", "train/patch_loss"),
)


@without_settings(*AlgorithmConfig.model_fields.keys() - {"batch_size"})
class GanConfig(AlgorithmConfig):
    """The settings that both algorithms have."""

    batch_size: Annotated[Count, Field(ge=1, le=1024)] = 1
    """Pictures of each side in an update. The default is 4 for the local generator, and for pictures of up to 64
    pixels."""
    learning_rate: Positive = 2e-4
    """Adam's learning rate for all networks. It falls to zero over the second half of the run. The default is 0.002 for
    the local generator."""
    channels: Annotated[Count, Field(ge=1, le=256)] = 64
    """Channels in the first layer of each network. The default is 16 for the local generator, and for pictures of up to
    64 pixels."""
    discriminator_halvings: Annotated[Count, Field(ge=1, le=5)] = 3
    """The discriminator's layers with a stride of 2. With 3 it judges patches of 70 pixels, with 2 of 34, and with 1 of
    16. The default is 1 for the local generator, and otherwise 2 for pictures under 128 pixels."""

    def optimizer(self, backend: Backend, module: nn.Module) -> Optimizer:
        return backend.optimizer(module, lambda at: self.learning_rate * min(1, 2 * (1 - at.share)), betas=_BETAS)


class CycleGANConfig(GanConfig):
    """CycleGAN's settings."""

    generator: Literal["resnet", "local"] = "resnet"
    """The paper's ResNet, or a local generator that changes backgrounds and colours and cannot move anything. The
    default is local if the pictures of either side have a fixed background."""
    blocks: Annotated[Count, Field(le=32)] = 9
    """Residual blocks in each ResNet generator. The default is 6 for pictures of up to 128 pixels, and 3 up to 64."""
    cycle_weight: NonNegative = 10.0
    """The weight of the cycle loss: the L1 distance from a picture to its translation translated back. The default is
    0.2 for the local generator."""
    identity_weight: NonNegative = 5.0
    """The weight of the identity loss: the L1 distance by which a generator changes a picture that has its own look
    already. It keeps colours as they are, so lower it if they must change. The default is 0 for the local generator."""
    foreground_weight: NonNegative = 1.0
    """With the local generator, the weight of a second cycle loss, over the pixels that are not background. It keeps
    small things from being erased."""
    overlap_weight: NonNegative = 3.0
    """With the local generator, the weight of the L1 distance from a translation to real pictures, where both show
    something other than the background. Lower it if things of different colours come out alike."""
    pool_size: Annotated[Count, Field(le=1000)] = 50
    """Earlier fakes of each side that are kept and shown to the discriminators again. 0 shows only the newest."""


class Pix2PixConfig(GanConfig):
    """pix2pix's settings."""

    l1_weight: NonNegative = 100.0
    """The weight of the L1 distance from a translation to the target picture of its pair."""


class Generators(Policy):
    """All that is needed of a trained translator: `networks["to_target"]` and, for CycleGAN, `["to_source"]`."""

    def __init__(self, **networks: nn.Module) -> None:
        super().__init__()
        self.encoder, self.networks = Encoder.empty(), nn.ModuleDict(networks)

    def act(self, obs: TensorDict, state: TensorDict, explore: Explore | None) -> ActResult:
        return to_bytes(self.networks["to_target"](to_signed(obs["obs"]))), state


class CycleGAN(Algorithm):
    """Learns both directions from unpaired pictures."""

    Config: ClassVar[type[GanConfig]] = CycleGANConfig
    capturable = True
    metrics = (
        *_GAN_METRICS,
        Metric("cycle_loss", "", "CycleGAN's L1 error after a round trip, summed both ways", "train/cycle_loss"),
        Metric("identity_loss", "", "CycleGAN's L1 change to pictures that need none", "train/identity_loss"),
        Metric("foreground_loss", "", "The cycle loss over pixels that are not background", "train/foreground_loss"),
        Metric("overlap_loss", "", "The L1 distance between overlapping foregrounds", "train/overlap_loss"),
    )
    policy: Generators
    backgrounds: Tensor
    """Of the source and the target. The discriminators judge differences from these, which are zero for the ResNet."""

    @staticmethod
    def make_policy(config: CycleGANConfig, spec: Spec) -> Generators:
        to_target, to_source = (
            LocalGenerator(config.channels, spec.action.shape)
            if config.generator == "local"
            else ResNetGenerator(config.channels, config.blocks)
            for _ in range(2)
        )
        return Generators(to_target=to_target, to_source=to_source)

    def __init__(self, config: CycleGANConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config, self.autocast, self.is_local = config, backend.autocast, config.generator == "local"
        self.policy = backend.place(self.make_policy(config, spec))
        judges = (
            PatchDiscriminator(3, config.channels, config.discriminator_halvings, is_normalised=not self.is_local)
            for _ in range(2)
        )
        self.discriminators = backend.place(nn.ModuleList(judges))
        self.pools = backend.place(nn.ModuleList(ImagePool(config.pool_size, spec.action.shape) for _ in range(2)))
        self.register_buffer("backgrounds", torch.zeros(2, *spec.action.shape, device=backend.device))
        self.generator_optimizer = config.optimizer(backend, self.policy)
        self.discriminator_optimizer = config.optimizer(backend, self.discriminators)

    def use_backgrounds(self, pictures: Tensor) -> None:
        """Takes the backgrounds of the source and of the target, uint8 [2, 3, H, W]."""
        if self.is_local:
            self.backgrounds.copy_(to_signed(pictures))
            self.policy.get_buffer("networks.to_target.backgrounds").copy_(self.backgrounds)
            self.policy.get_buffer("networks.to_source.backgrounds").copy_(self.backgrounds.flip(0))

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield self.update

    def update(self, batch: Batch) -> Update:
        reals = to_signed(batch.obs["obs"]), to_signed(batch.action)
        with self.autocast():
            fakes = self.policy.networks["to_source"](reals[1]), self.policy.networks["to_target"](reals[0])
            fooling = self.judge(0, fakes[0], as_real=True) + self.judge(1, fakes[1], as_real=True)
            distances = self.distances(reals, fakes)
        self.generator_optimizer.minimize(fooling + sum(weight * loss for weight, loss in distances.values()))
        with self.autocast():
            judging = sum(
                (self.judge(side, reals[side], as_real=True) + self.judge(side, pool(fakes[side]), as_real=False)) / 2
                for side, pool in enumerate(self.pools)
            )
        self.discriminator_optimizer.minimize(torch.as_tensor(judging))
        return _losses(generator_loss=fooling, patch_loss=judging, **{name: x for name, (_, x) in distances.items()})

    def judge(self, side: int, images: Tensor, as_real: bool) -> Tensor:
        return least_squares(self.discriminators[side](images - self.backgrounds[side]), as_real)

    def distances(self, reals: Sides, fakes: Sides) -> WeightedLosses:
        """The generators' L1 losses, each after its weight."""
        config, to_target, to_source = self.config, self.policy.networks["to_target"], self.policy.networks["to_source"]
        restored = to_source(fakes[1]), to_target(fakes[0])
        losses: WeightedLosses = {"cycle_loss": (config.cycle_weight, sum(map(mean_distance, restored, reals)))}
        if config.identity_weight:
            unchanged = to_source(reals[0]), to_target(reals[1])
            losses["identity_loss"] = config.identity_weight, sum(map(mean_distance, unchanged, reals))
        if self.is_local:
            masks = list(map(foreground, reals, self.backgrounds))
            losses["foreground_loss"] = config.foreground_weight, sum(map(masked_distance, restored, reals, masks))
            losses["overlap_loss"] = config.overlap_weight, sum(map(overlap_distance, fakes, masks[::-1], reals, masks))
        return losses


class Pix2Pix(Algorithm):
    """Learns from the source to the target, from pairs. Its discriminator sees the source beside each picture."""

    Config: ClassVar[type[GanConfig]] = Pix2PixConfig
    capturable = True
    metrics = (*_GAN_METRICS, Metric("l1_loss", "", "pix2pix's L1 error on the latest batch", "train/l1_loss"))
    policy: Generators

    @staticmethod
    def make_policy(config: Pix2PixConfig, spec: Spec) -> Generators:
        return Generators(to_target=UNetGenerator(config.channels, min(spec.action.shape[1:])))

    def __init__(self, config: Pix2PixConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config, self.autocast = config, backend.autocast
        self.policy = backend.place(self.make_policy(config, spec))
        self.judge = backend.place(PatchDiscriminator(6, config.channels, config.discriminator_halvings))
        self.generator_optimizer = config.optimizer(backend, self.policy)
        self.discriminator_optimizer = config.optimizer(backend, self.judge)

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield self.update

    def update(self, batch: Batch) -> Update:
        source, target = to_signed(batch.obs["obs"]), to_signed(batch.action)
        with self.autocast():
            fake = self.policy.networks["to_target"](source)
            real_pair, fake_pair = torch.cat([source, target], dim=1), torch.cat([source, fake], dim=1)
            judging = (
                cross_entropy(self.judge(real_pair), True) + cross_entropy(self.judge(fake_pair.detach()), False)
            ) / 2
        self.discriminator_optimizer.minimize(judging)
        with self.autocast():
            fooling, distance = cross_entropy(self.judge(fake_pair), True), mean_distance(fake, target)
        self.generator_optimizer.minimize(fooling + self.config.l1_weight * distance)
        return _losses(generator_loss=fooling, patch_loss=judging, l1_loss=distance)


TRANSLATORS: dict[str, type[CycleGAN | Pix2Pix]] = {"cyclegan": CycleGAN, "pix2pix": Pix2Pix}


def picture_spec(size: tuple[int, int]) -> Spec:
    layout = ImageSpec(raw_shape=(3, *size), channels_last=False, black=0, white=255, raw_colour=True, colour=True)
    picture = ArraySpec(shape=(3, *size), dtype="uint8", picture=layout)
    return Spec(observation={"obs": picture}, action=picture, action_space="a picture")


def picture_batch(source: Tensor, target: Tensor) -> Batch:
    ones = torch.ones(len(source), device=source.device)
    return Batch(
        {"obs": source, "next_obs": source, "action": target} | dict.fromkeys(["reward", "discount", "weight"], ones)
    )


def to_signed(pictures: Tensor) -> Tensor:
    return pictures.float() / 127.5 - 1


def to_bytes(images: Tensor) -> Tensor:
    return ((images + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def _losses(**losses: Tensor | int) -> Update:
    return Update({name: torch.as_tensor(loss).detach() for name, loss in losses.items()})
