import io

import numpy as np
import pytest
import torch
from kornia import augmentation, enhance
from learning import image_space, spec_of
from PIL import Image

from volery.common.agent import Explore
from volery.common.errors import UserError
from volery.learner.augment import fast
from volery.learner.augment.config import RECIPES
from volery.learner.augment.pipeline import preview_png
from volery.learner.networks.encoders import EncoderConfig

COLOUR, GREY = spec_of(image_space(20, 20, 3), stack=2), spec_of(image_space(20, 20), stack=3)
ANY_IMAGE = ["shift", "intensity", "crop", "resized-crop", "affine", "blur", "flip", "solarise", "RandomErasing"]
COLOUR_ONLY = ["colour-jitter", "greyscale", "RandomRGBShift"]


def pipeline(operations, spec=COLOUR, **switches):
    return EncoderConfig(augment=operations, **switches).augmentation(spec)


def repeated(spec, count=64):
    """One frame, in every place of every stack."""
    frame = torch.randint(
        256, spec.observation["obs"].shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    return {"obs": frame.repeat(count, spec.stack, 1, 1, 1)}


def test_shifts_move_a_coordinate_coded_image_by_whole_pixels():
    rows, columns = torch.meshgrid(torch.arange(20), torch.arange(30), indexing="ij")
    shifted = fast.RandomShift(pad=2)(torch.stack([rows, columns]).byte().repeat(1000, 1, 1, 1))
    assert shifted.dtype == torch.uint8
    moves = shifted[:, :, 10, 10].long() - 10
    assert set(map(tuple, moves.tolist())) == {(down, right) for down in range(-2, 3) for right in range(-2, 3)}
    assert torch.equal(shifted[:, 0], (rows + moves[:, 0, None, None]).clamp(0, 19))
    assert torch.equal(shifted[:, 1], (columns + moves[:, 1, None, None]).clamp(0, 29))


def test_our_shift_and_intensity_equal_kornia_s():
    images = torch.randint(256, (16, 4, 21, 30), dtype=torch.uint8)
    crop = augmentation.RandomCrop((21, 30), padding=4, padding_mode="replicate")
    draw = crop.forward_parameters(images.shape)
    corners = draw["src"][:, 0].flip(1).long()
    assert len(corners.unique(dim=0)) > 8
    assert torch.equal(fast.shift(images, 4, corners) / 255, crop(images / 255, params=draw))
    factors = 1 + 0.05 * torch.randn(16)
    expected = enhance.adjust_contrast(images / 255, factors, clip_output=False)
    torch.testing.assert_close(fast.brighten(images, factors), expected)
    torch.testing.assert_close(fast.brighten(images / 255, factors), expected)


@pytest.mark.parametrize("shape", [(4, 9, 13), (3, 7, 2), (1, 1, 1), (4, 3, 5)])
@pytest.mark.parametrize("pad", [0, 2, 6])
def test_bytes_are_shifted_and_brightened_exactly_as_floats_are(shape, pad):
    """They take different paths on a CPU. Some of these shifts are longer than the image."""
    corners = torch.cartesian_prod(*[torch.arange(2 * pad + 1)] * 2)
    images = torch.randint(256, (len(corners), 2, *shape), dtype=torch.uint8)[:, 1]
    shifted = fast.shift(images, pad, corners)
    assert shifted.is_contiguous()
    assert torch.equal(shifted.float(), fast.shift(images.float(), pad, corners))
    factors = torch.rand(len(images)) + 0.5
    brighter = fast.brighten(images, factors)
    assert brighter.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(brighter, fast.brighten(images.float(), factors / 255))


def test_intensity_is_a_clipped_normal():
    factors = fast.RandomIntensity()(torch.ones(20_000, 1, 1, 1))
    assert [factors.min(), factors.max(), factors.std()] == pytest.approx([0.9, 1.1, 0.048], abs=0.001)


@pytest.mark.parametrize(
    ("name", "spec"), [(name, COLOUR) for name in ANY_IMAGE + COLOUR_ONLY] + [(name, GREY) for name in ANY_IMAGE]
)
def test_draws_differ_between_samples_and_not_within_a_stack(name, spec):
    augment, obs = pipeline([{"name": name, "p": 0.5 if name in ("flip", "greyscale") else 1}], spec), repeated(spec)
    result = augment(obs)["obs"]
    assert result.shape[1:] == augment.fixed(obs)["obs"].shape[1:] == augment.shapes["obs"]
    frames = result.unflatten(1, (spec.stack, -1))
    torch.testing.assert_close(frames, frames[:, :1].expand_as(frames))
    assert len(result.unique(dim=0)) >= (2 if name in ("flip", "greyscale") else 6)
    assert torch.equal(obs["obs"], repeated(spec)["obs"]), "the input is left alone"


@pytest.mark.parametrize("name", ["shift", "intensity", "blur", "flip", "greyscale", "resized-crop"])
def test_each_operation_has_a_probability(name):
    torch.manual_seed(0)
    obs, arguments = repeated(COLOUR, 400), {"shift": {"pad": 5}, "blur": {"sigma": [1, 2]}}.get(name, {})
    result = fast.as_floats(pipeline([{"name": name, "p": 0.25, **arguments}])(obs)["obs"])
    changed = (result - obs["obs"].flatten(1, 2) / 255).abs().flatten(1).amax(1) > 1e-5
    assert changed.float().mean() == pytest.approx(0.25, abs=0.07)


def test_greying_keeps_the_frames_of_a_stack_apart():
    stack = torch.tensor([255, 0, 0, 0, 0, 255], dtype=torch.uint8).view(1, 2, 3, 1, 1).expand(-1, -1, -1, 20, 20)
    result = pipeline([{"name": "grayscale", "p": 1}])({"obs": stack})["obs"]
    assert result[0, :, 0, 0].tolist() == pytest.approx([0.299] * 3 + [0.114] * 3, abs=1e-3)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_runs_and_those_without_colour_run_on_grey(recipe):
    assert pipeline(recipe)(repeated(COLOUR))["obs"].shape == (64, 6, 20, 20)
    if recipe in ("byol-colour", "simclr"):
        with pytest.raises(UserError, match="needs colour images"):
            pipeline(recipe, GREY)
    else:
        assert pipeline(recipe, GREY)(repeated(GREY))["obs"].shape == (64, 3, 20, 20)


def test_a_kornia_class_without_a_probability_is_always_applied():
    augment = pipeline([{"name": "PadTo", "size": [24, 22]}])
    assert torch.equal(augment(repeated(COLOUR))["obs"], augment.fixed(repeated(COLOUR))["obs"])
    assert augment.shapes == {"obs": (6, 24, 22)}


def test_acting_and_targets_use_the_deterministic_counterparts_unless_switched():
    once_a_call = {"name": "RandomMotionBlur", "kernel_size": [3, 7], "angle": 0.0, "direction": 0.0, "p": 1}
    operations, obs = (
        ["shift", {"name": "crop", "size": 16, "padding": 1}, "blur", once_a_call, "normalise"],
        repeated(COLOUR, 8),
    )
    centre = obs["obs"].flatten(1, 2)[..., 2:18, 2:18] / 255 * 2 - 1
    explore = Explore(np.random.default_rng(0), 0, 0)
    usual, switched = pipeline(operations), pipeline(operations, augment_targets=False, augment_acting=True)
    state = torch.get_rng_state()
    for result in usual.for_acting(obs, explore), switched.for_acting(obs, None), switched.for_target(obs):
        torch.testing.assert_close(result["obs"], centre)
    assert len(switched.for_acting(obs, explore)["obs"].unique(dim=0)) > 4
    assert torch.equal(state, torch.get_rng_state()), "acting leaves the learner's generator alone"
    assert len(usual.for_target(obs)["obs"].unique(dim=0)) > 4


@pytest.mark.parametrize("typed", ["SPR", "shift, intensity", ["drq", "intensity"], '["shift", {"name": "intensity"}]'])
def test_the_list_as_people_type_it(typed):
    assert EncoderConfig(augment=typed).augment == ({"name": "shift"}, {"name": "intensity"})


def test_the_preview_shows_each_stack_before_and_after():
    obs = repeated(COLOUR)
    sheet = np.array(Image.open(io.BytesIO(preview_png(COLOUR, obs, pipeline([{"name": "flip", "p": 1}])(obs)))))
    frame = obs["obs"][0, 0].permute(1, 2, 0).numpy()
    np.testing.assert_array_equal(sheet[:20, 20:40], frame)
    np.testing.assert_array_equal(sheet[:20, sheet.shape[1] // 2 :][:, :20], frame[:, ::-1])
