"""Which parts of an observation are images, and how each is stored."""

import math
from typing import Any

from gymnasium import Space, spaces

from volery.actors.config import PerKeyPixelsConfig
from volery.common.errors import UserError
from volery.common.image import BRIGHTNESS_RANGES, SMALLEST_IMAGE, ImageSpec
from volery.common.spec import NO_LIMIT, ArraySpec

DEFAULT_SIZE = 84
_MIN_AMBIGUOUS_SIZE, _MAX_UNRESIZED_SIZE = 32, 128


def default_stack(image: ArraySpec) -> int:
    """3 frames for colour and 4 for grey. An image with more planes than one frame has counts as a stack already."""
    return {(True, 3): 3, (False, 1): 4}.get((image.colour, image.shape[0]), 1)


def image_spec(space: Space[Any], name: str, config: PerKeyPixelsConfig) -> ArraySpec | None:
    """How to store the space as an image, or None if it is not one: see `IMAGE_HELP`.

    A leading fourth axis is the environment's own frame stack.
    """
    if config.image is False or not isinstance(space, spaces.Box) or not 2 <= len(shape := space.shape) <= 4:
        return None
    black, white = config.range or (float(space.low.min()), float(space.high.max()))
    channels_last = len(shape) > 2 and shape[-1] <= shape[-3]
    height, width = shape[-3:-1] if channels_last else shape[-2:]
    planes = math.prod(shape) // (height * width)
    is_brightness = (black, white) in BRIGHTNESS_RANGES
    # A small table of numbers is more often features than a picture.
    is_clearly_image = white == 255 or len(shape) > 2 or "depth" in name.lower()
    min_size = (
        SMALLEST_IMAGE if config.image or config.range or (is_brightness and is_clearly_image) else _MIN_AMBIGUOUS_SIZE
    )
    if min(height, width) < min_size or not -NO_LIMIT < black < white < NO_LIMIT:
        return None
    if not (is_brightness or planes == 1 or config.image or config.range):
        return None
    if config.grey and channels_last and shape[-1] == 4:
        raise UserError(f"{name} has 4 channels, which pixels.grey cannot read. Drop the alpha channel.")
    is_depth = space.dtype != "uint8" and (not is_brightness or (planes == 1 and "depth" in name.lower()))
    raw_colour = not is_depth and len(shape) > 2 and shape[-1 if channels_last else -3] == 3
    colour = raw_colour and not config.grey
    if config.size or max(height, width) > _MAX_UNRESIZED_SIZE:
        height = width = config.size or DEFAULT_SIZE
    picture = ImageSpec(
        raw_shape=shape,
        channels_last=channels_last,
        black=black,
        white=white,
        raw_colour=raw_colour,
        colour=colour,
        strict=not config.range,
    )
    return ArraySpec(
        shape=(planes // 3 if raw_colour and not colour else planes, height, width),
        dtype="float16" if is_depth else "uint8",
        picture=picture,
    )
