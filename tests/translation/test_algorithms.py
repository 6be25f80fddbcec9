"""CycleGAN's and pix2pix's losses by hand, the pool by its frequencies, and the networks' shapes."""

import math

import numpy as np
import pytest
import torch
from learning import make_trainer

from volery import Backend, Batch
from volery.learner.translation.algorithms import CycleGAN, Pix2Pix, picture_batch, picture_spec
from volery.learner.translation.losses import ImagePool, cross_entropy, foreground, least_squares, overlap_distance
from volery.learner.translation.networks import LocalGenerator, PatchDiscriminator, ResNetGenerator, UNetGenerator

BATCH = picture_batch(*(torch.full((2, 3, 16, 16), value, dtype=torch.uint8) for value in (0, 255)))
"""The source is -1 everywhere, and the target 1."""


def small(algorithm, **settings):
    return make_trainer(algorithm, spec=picture_spec((16, 16)), channels=2, discriminator_halvings=1, **settings)


def minimised_by(algorithm):
    losses = []
    algorithm.generator_optimizer.minimize = algorithm.discriminator_optimizer.minimize = losses.append
    return {name: x.item() for name, x in algorithm.update(BATCH).metrics.items()}, [x.item() for x in losses]


def test_the_adversarial_losses():
    scores = torch.tensor([0.0, 3.0])
    assert (least_squares(scores, True), least_squares(scores, False)) == (2.5, 4.5)
    odds = torch.tensor([math.log(3)])
    assert (cross_entropy(odds, True), cross_entropy(odds, False)) == pytest.approx((-math.log(0.75), -math.log(0.25)))


def test_cyclegan_s_losses():
    algorithm = small(CycleGAN).algorithm
    algorithm.policy.networks["to_target"].forward = lambda x: x / 2 + 1  # -1 becomes 0.5, and 1 becomes 1.5
    algorithm.policy.networks["to_source"].forward = lambda x: x - 1  # 1 becomes 0, and -1 becomes -2
    of_source, of_target = algorithm.discriminators
    of_source.forward, of_target.forward = (lambda x: x + 3), (lambda x: 4 * x)
    fooling, cycle, identity = (3 - 1) ** 2 + (2 - 1) ** 2, 0.5 + 0, 0.5 + 1
    judging = ((2 - 1) ** 2 + 3**2) / 2 + ((4 - 1) ** 2 + 2**2) / 2
    metrics, losses = minimised_by(algorithm)
    assert metrics == {"generator_loss": fooling, "patch_loss": judging, "cycle_loss": cycle, "identity_loss": identity}
    assert losses == [fooling + 10 * cycle + 5 * identity, judging]
    assert [pool.images[:3, 0, 0, 0].tolist() for pool in algorithm.pools] == [[0, 0, 0], [0.5, 0.5, 0]]


def test_the_local_generator_s_losses():
    algorithm = small(CycleGAN, generator="local", identity_weight=0).algorithm
    backgrounds = torch.stack([BATCH.obs["obs"][0], BATCH.action[0]])
    backgrounds[0, :, 0, :2], backgrounds[1, :, 0, 1:5] = 255, 0  # so 2 and 4 pixels are foreground, and 1 is in both
    algorithm.use_backgrounds(backgrounds)
    algorithm.policy.networks["to_target"].forward = lambda x: x / 2 + 1
    algorithm.policy.networks["to_source"].forward = lambda x: x - 1
    for discriminator in algorithm.discriminators:
        discriminator.forward = lambda x: x[..., -1, -1]
    fooling = (0 + 1 - 1) ** 2 + (0.5 - 1 - 1) ** 2  # each fake less its background, less 1
    cycle, overlap = 0.5 + 0, 1 + 0.5
    metrics, losses = minimised_by(algorithm)
    assert (metrics["foreground_loss"], metrics["overlap_loss"]) == (cycle, overlap)
    assert losses[0] == fooling + 10 * cycle + cycle + 3 * overlap


def test_only_overlapping_foregrounds_are_compared():
    fakes, reals = torch.tensor([[[3.0, 0, 0], [0, 0, 0]], [[0, 0, 0], [5, 9, 0]]]).view(2, 2, 1, 1, 3)
    masks = [foreground(x, torch.zeros(())) for x in (fakes, reals)]
    assert [mask.flatten().tolist() for mask in masks] == [[1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 0]]
    assert overlap_distance(fakes, masks[0], reals, masks[1]) == 0
    assert overlap_distance(fakes, masks[0], reals, (reals > 0).float()) == 2


def test_the_local_generator_changes_nothing_far_from_the_foreground():
    generator = LocalGenerator(4, (3, 16, 16))
    image = generator.backgrounds.uniform_(-1, 1)[:1].clone()
    image[..., 5, 9] += 1
    changed = (generator(image) != generator.backgrounds[1]).any(dim=1)[0]
    assert changed.sum() == changed[4:7, 8:11].sum() == 9


def test_pix2pix_s_losses():
    algorithm = small(Pix2Pix).algorithm
    algorithm.policy.networks["to_target"].forward = lambda x: x / 2
    algorithm.judge.forward = lambda pair: pair[:, :3] + 2 * pair[:, 3:]  # 1 for the real pair, and -2 for the fake
    judging, fooling = (math.log1p(math.exp(-1)) + math.log1p(math.exp(-2))) / 2, math.log1p(math.exp(2))
    assert minimised_by(algorithm)[1] == pytest.approx([judging, fooling + 100 * 1.5])


def test_the_pool_returns_an_old_fake_half_of_the_time_and_none_twice():
    torch.manual_seed(0)
    pool, fakes = ImagePool(5, ()), torch.arange(1.0, 6006)
    returned = torch.cat([pool(batch) for batch in fakes.split(4)])
    assert returned[:5].tolist() == [1, 2, 3, 4, 5], "until it is full, it returns the new one"
    is_old = (returned != fakes).numpy()
    assert is_old.mean() == pytest.approx(0.5, abs=0.025)
    assert sorted([*returned[5:].tolist(), *pool.images.tolist()]) == fakes.tolist()
    # Each swap takes any of the 5 alike, so the number of swaps that a fake stays for is geometric.
    swaps = np.cumsum(is_old)
    stayed = swaps[is_old] - swaps[returned[is_old].long() - 1]
    np.testing.assert_allclose(np.bincount(stayed)[1:5] / len(stayed), 0.2 * 0.8 ** np.arange(4), atol=0.03)


@pytest.mark.parametrize("size", [(16, 16), (17, 31), (84, 84), (42, 70)])
def test_generators_keep_any_size_and_treat_each_picture_alone(size):
    images = torch.rand(2, 3, *size)
    for generator in ResNetGenerator(2, 1).eval(), UNetGenerator(2, min(size)).eval():
        assert generator(images).shape == images.shape
        torch.testing.assert_close(generator(images)[:1], generator(images[:1]), atol=1e-4, rtol=0)


def test_the_default_networks_have_the_published_sizes():
    with torch.device("meta"):
        networks = ResNetGenerator(64, 9), UNetGenerator(64, 256), PatchDiscriminator(3, 64, 3)
        assert networks[2](torch.empty(1, 3, 256, 256)).shape == (1, 1, 30, 30)
    assert [round(sum(map(torch.numel, each.parameters())) / 1e6, 2) for each in networks] == [11.38, 54.41, 2.76]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("algorithm", "settings"), [(CycleGAN, {}), (CycleGAN, {"generator": "local"}), (Pix2Pix, {})])
def test_an_update_moves_every_weight_and_reads_nothing_back(algorithm, settings, precision):
    trainer = small(algorithm, precision=precision, **settings)
    before = {name: x.clone() for name, x in trainer.algorithm.named_parameters() if name.endswith("weight")}
    trainer.update(picture_batch(*torch.randint(256, (2, 2, 3, 16, 16), dtype=torch.uint8)), 0)
    assert [name for name, x in before.items() if torch.equal(x, trainer.algorithm.get_parameter(name))] == []
    on_meta = algorithm(trainer.config, trainer.spec, Backend(torch.device("meta"), torch.float32))
    on_meta.generator_optimizer.step = on_meta.discriminator_optimizer.step = lambda gradients: None
    assert (
        on_meta.update(Batch({name: x.to("meta") for name, x in BATCH.columns.items()})).metrics["patch_loss"].is_meta
    )
