"""Building an augmentation operation, ours or Kornia's, from its entry in the config."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor
from torch.nn import functional

from volery.common.errors import UserError, did_you_mean
from volery.learner.augment.config import RECIPES, AugmentEntry, canonical_name
from volery.learner.augment.fast import RandomIntensity, RandomShift, as_floats

Transform = Callable[[Tensor], Tensor]
Shape = tuple[int, ...]

_NEED_COLOUR = {
    *("ColorJiggle", "ColorJitter", "RandomChannelDropout", "RandomChannelShuffle", "RandomGrayscale", "RandomHue"),
    *("RandomPlanckianJitter", "RandomRGBShift", "RandomSaturation"),
}
_DOWNLOADS_A_MODEL = "RandomDissolving"
_PROBE_IMAGES, _PROBE_CALLS = 2, 12


@dataclass(frozen=True)
class AugmentOp:
    """One augmentation operation, built for images of one shape. `shape` is that of its output."""

    random: Transform
    fixed: Transform | None
    """Its deterministic counterpart, with the same output size. None leaves the image as it is."""
    shape: Shape


def _kornia_names(height: int, width: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """Maps our names to Kornia's classes and their default arguments."""
    kernel = max(3, min(height, width) // 10 | 1)
    return {
        "crop": ("RandomCrop", {"size": (height - height // 10, width - width // 10)}),
        "resized-crop": ("RandomResizedCrop", {"size": (height, width), "scale": (0.7, 1.0)}),
        "affine": ("RandomAffine", {"degrees": 5.0, "translate": (0.05, 0.05), "padding_mode": "border", "p": 1.0}),
        "blur": ("RandomGaussianBlur", {"kernel_size": (kernel, kernel), "sigma": (0.1, 2.0), "p": 0.5}),
        "flip": ("RandomHorizontalFlip", {"p": 0.5}),
        "colour-jitter": ("ColorJitter", {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0.1}),
        "greyscale": ("RandomGrayscale", {"p": 0.2}),
        "solarise": ("RandomSolarize", {"p": 0.1}),
        "normalise": ("Normalize", {"mean": 0.5, "std": 0.5}),
    }


def build(entry: AugmentEntry, shape: Shape, colour: bool) -> AugmentOp:
    """Builds the operation for images of `shape`, [planes, H, W]. Raises UserError if the entry is invalid."""
    name, arguments = str(entry["name"]), {key: value for key, value in entry.items() if key != "name"}
    try:
        match canonical_name(name):
            case "shift":
                default_arguments = {"pad": max(1, round(min(shape[1:]) / 21))}  # 4 of 84
                return AugmentOp(RandomShift.model_validate(default_arguments | arguments), None, shape)
            case "intensity":
                return AugmentOp(RandomIntensity.model_validate(arguments), None, shape)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"algo.augment: {name} cannot take that {first['loc'][0]}: {first['msg']}.") from None
    with torch.random.fork_rng(devices=[]):  # seeded, so that every process builds the same operation
        torch.default_generator.manual_seed(0)
        return _from_kornia(name, arguments, shape, colour)


def _from_kornia(name: str, arguments: dict[str, Any], shape: Shape, colour: bool) -> AugmentOp:
    from kornia import augmentation  # here, as it takes most of a second to import

    named = _kornia_names(*shape[1:])
    classes: dict[str, Any] = {
        key: value
        for key, value in vars(augmentation).items()
        if isinstance(value, type) and issubclass(value, augmentation.AugmentationBase2D) and "Base" not in key
    }
    class_name, defaults = named.get(canonical_name(name), (name, {}))
    if class_name not in classes or class_name == _DOWNLOADS_A_MODEL:
        known = ["shift", "intensity", *named, *RECIPES]
        raise UserError(
            f"algo.augment cannot use {name}.{did_you_mean(name, {*known, *classes} - {name})}\n"
            f"Choose from {', '.join(known)}; or a class of kornia.augmentation that changes each 2-D image by itself."
        )
    if class_name in _NEED_COLOUR and not colour:
        raise UserError(
            f"algo.augment: {name} needs colour images, and the one of {shape[1]}x{shape[2]} is grey.\n"
            "Use intensity, or the recipe byol-mono; or give each image its own list, in algo.per_key."
        )
    if arguments.get("same_on_batch"):
        raise UserError(f"algo.augment: each sample gets a draw of its own, so {name} cannot take same_on_batch.")
    arguments = defaults | {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
    if isinstance(size := arguments.get("size"), int) and name != class_name:
        arguments["size"] = size, size
    # We apply p ourselves: Kornia's crops apply it to the whole batch, and its other classes transform every image
    # before they choose some.
    p_parameter = inspect.signature(classes[class_name]).parameters.get("p")
    p = arguments.pop("p", p_parameter.default if p_parameter else 1)
    if isinstance(p, bool) or not isinstance(p, int | float) or not 0 <= p <= 1:
        raise UserError(f"algo.augment: the p of {name} must be a number from 0 to 1.")
    try:
        module = classes[class_name](**arguments, **({"p": 1.0} if p_parameter else {}))
        is_geometric = isinstance(module, augmentation.GeometricAugmentationBase2D)
        transform = _KorniaTransform(module, shape[0] if is_geometric else 3 if colour else 1)
        images = torch.rand(shape).repeat(_PROBE_IMAGES, 1, 1, 1)
        samples = torch.cat([transform(images) for _ in range(_PROBE_CALLS)])  # some classes draw once for each call
    except Exception as error:  # Kornia checks its arguments with many kinds of exception
        size = f"{shape[1]}x{shape[2]}"
        raise UserError(
            f"algo.augment: {name} with {arguments} fails on {size} images: {error}\n"
            f"See the arguments of kornia.augmentation.{class_name}; a range is a list of two numbers."
        ) from error
    if not samples.isfinite().all():
        raise UserError(f"algo.augment: {name} with {arguments} produces pixels that are not finite (NaN or infinity).")

    result = tuple(samples.shape[1:])
    if p < 1:
        if result != shape:
            raise UserError(f"algo.augment: {name} changes the size of an image, so its p must be 1.")
        return AugmentOp(partial(_apply_with_probability, transform, p), None, shape)
    # The usual counterparts are plain torch, as Kornia's calls cannot be exported with a free batch size.
    if class_name == "Normalize":
        black, white = (transform(torch.full((1, shape[0], 1, 1), level))[0] for level in (0.0, 1.0))
        return AugmentOp(transform, partial(_map_levels, black, white), result)
    if (samples == samples[0]).all():  # nothing about it is random
        return AugmentOp(transform, transform, result)
    if result == shape:
        return AugmentOp(transform, None, shape)
    is_crop = class_name == "RandomCrop"
    if is_crop and (result[1] > shape[1] or result[2] > shape[2]):
        raise UserError(f"algo.augment: the size of {name} is larger than the image, which is {shape[1]}x{shape[2]}.")
    return AugmentOp(transform, partial(_centre_crop if is_crop else _resize, result[1:]), result)


def _map_levels(black: Tensor, white: Tensor, images: Tensor) -> Tensor:
    return black.to(images.device) + as_floats(images) * (white - black).to(images.device)


def _centre_crop(size: Shape, images: Tensor) -> Tensor:
    top, left = ((whole - part) // 2 for whole, part in zip(images.shape[2:], size, strict=True))
    return as_floats(images[..., top : top + size[0], left : left + size[1]])


def _resize(size: Shape, images: Tensor) -> Tensor:
    resized: Tensor = functional.interpolate(as_floats(images), size, mode="bilinear", align_corners=True)
    return resized


def _apply_with_probability(transform: Transform, p: float, images: Tensor) -> Tensor:
    chosen = (torch.rand(len(images)) < p).nonzero()[:, 0].to(images.device)
    images = as_floats(images)
    return images.index_put((chosen,), transform(images[chosen])) if len(chosen) else images


@dataclass(frozen=True)
class _KorniaTransform:
    """Applies a Kornia module to a stack, `planes` planes at a time, with the same random parameters for each part."""

    module: Any
    planes: int

    def __call__(self, images: Tensor) -> Tensor:
        parts = as_floats(images).split(self.planes, dim=1)
        params = self.module.forward_parameters(parts[0].shape)
        return torch.cat([self.module(part, params=params) for part in parts], dim=1)
