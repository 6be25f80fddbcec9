"""CycleGAN (Zhu et al., 2017) and pix2pix (Isola et al., 2017), as algorithms that the trainer runs.

A batch's observation is a picture of the source, and its action one of the target.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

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
from volery.learner.translation.losses import ImagePool, cross_entropy, least_squares, mean_distance
from volery.learner.translation.networks import PatchDiscriminator, ResNetGenerator, UNetGenerator, initialised

_BETAS = 0.5, 0.999
_GAN_METRICS = (
    Metric("generator_loss", "", "A translator's adversarial loss on the latest batch", "train/generator_loss"),
    Metric("patch_loss", "", "The loss of a translator's discriminators on the latest batch", "train/patch_loss"),
)


@without_settings(*AlgorithmConfig.model_fields.keys() - {"batch_size"})
class GanConfig(AlgorithmConfig):
    """The settings that both algorithms have."""

    batch_size: Annotated[Count, Field(ge=1, le=1024)] = 1
    """Pictures of each side in an update. The default is 4 for pictures of up to 64 pixels."""
    learning_rate: Positive = 2e-4
    """Adam's learning rate for all networks. It falls to zero over the second half of the run."""
    channels: Annotated[Count, Field(ge=1, le=256)] = 64
    """Channels in the first layer of each network. The default is 16 for pictures of up to 64 pixels."""
    discriminator_halvings: Annotated[Count, Field(ge=1, le=5)] = 3
    """The discriminator's layers with a stride of 2. With 3 it judges patches of 70 pixels, with 2 of 34, and with 1 of
    16. The default is 2 for pictures under 128 pixels."""

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        side = min(spec.action.shape[1:])
        small = {"batch_size": 4, "channels": 16} if side <= 64 else {}
        return small | ({"discriminator_halvings": 2} if side < 128 else {})

    def optimizer(self, backend: Backend, module: nn.Module) -> Optimizer:
        return backend.optimizer(module, lambda at: self.learning_rate * min(1, 2 * (1 - at.share)), betas=_BETAS)


class CycleGANConfig(GanConfig):
    """CycleGAN's settings."""

    blocks: Annotated[Count, Field(le=32)] = 9
    """Residual blocks in each generator. The default is 6 for pictures of up to 128 pixels, and 3 up to 64."""
    cycle_weight: NonNegative = 10.0
    """The weight of the cycle loss: the L1 distance from a picture to its translation translated back."""
    identity_weight: NonNegative = 5.0
    """The weight of the identity loss: the L1 distance by which a generator changes a picture that has its own look
    already. It keeps colours as they are, so lower it if they must change."""
    pool_size: Annotated[Count, Field(le=1000)] = 50
    """Earlier fakes of each side that are kept and shown to the discriminators again. 0 shows only the newest."""

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        side = min(spec.action.shape[1:])
        return super().defaults_for(spec) | ({} if side > 128 else {"blocks": 6 if side > 64 else 3})


class Pix2PixConfig(GanConfig):
    """pix2pix's settings."""

    l1_weight: NonNegative = 100.0
    """The weight of the L1 distance from a translation to the target picture of its pair."""


class Generators(Policy):
    """All that is needed of a trained translator: `networks["to_target"]` and, for CycleGAN, `["to_source"]`."""

    def __init__(self, **networks: nn.Module) -> None:
        super().__init__()
        self.encoder, self.networks = Encoder.empty(), initialised(nn.ModuleDict(networks))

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
    )
    policy: Generators

    @staticmethod
    def make_policy(config: CycleGANConfig, spec: Spec) -> Generators:
        to_target, to_source = (ResNetGenerator(config.channels, config.blocks) for _ in range(2))
        return Generators(to_target=to_target, to_source=to_source)

    def __init__(self, config: CycleGANConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config, self.autocast = config, backend.autocast
        self.policy = backend.place(self.make_policy(config, spec))
        judges = nn.ModuleList(PatchDiscriminator(3, config.channels, config.discriminator_halvings) for _ in range(2))
        self.discriminators = backend.place(initialised(judges))
        self.pools = backend.place(nn.ModuleList(ImagePool(config.pool_size, spec.action.shape) for _ in range(2)))
        self.generator_optimizer = config.optimizer(backend, self.policy)
        self.discriminator_optimizer = config.optimizer(backend, self.discriminators)

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield self.update

    def update(self, batch: Batch) -> Update:
        source, target = to_signed(batch.obs["obs"]), to_signed(batch.action)
        to_target, to_source = self.policy.networks["to_target"], self.policy.networks["to_source"]
        with self.autocast():
            reals, fakes = (source, target), (to_source(target), to_target(source))
            fooling = sum(least_squares(judge(x), True) for judge, x in zip(self.discriminators, fakes, strict=True))
            cycle = mean_distance(to_target(fakes[0]), target) + mean_distance(to_source(fakes[1]), source)
            identity = mean_distance(to_target(target), target) + mean_distance(to_source(source), source)
        self.generator_optimizer.minimize(
            fooling + self.config.cycle_weight * cycle + self.config.identity_weight * identity
        )
        with self.autocast():
            judging = sum(
                (least_squares(judge(real), True) + least_squares(judge(pool(fake)), False)) / 2
                for judge, pool, real, fake in zip(self.discriminators, self.pools, reals, fakes, strict=True)
            )
        self.discriminator_optimizer.minimize(torch.as_tensor(judging))
        return _losses(generator_loss=fooling, patch_loss=judging, cycle_loss=cycle, identity_loss=identity)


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
        self.judge = backend.place(initialised(PatchDiscriminator(6, config.channels, config.discriminator_halvings)))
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
