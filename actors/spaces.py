"""From Gymnasium's spaces to a `Spec`."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from volery.actors.config import PixelsConfig
from volery.common.errors import UserError
from volery.common.picture import WHAT_AN_IMAGE_IS, Picture
from volery.common.spec import Field, Spec

Path = tuple[str | int, ...]

DEFAULT_SIZE = 84
_SMALLEST_IMAGE, _SMALLEST_TABLE, _LARGEST_KEPT = 8, 32, 128


def describe(observation_space: Space[Any], action_space: Space[Any], pixels: PixelsConfig) -> Spec:
    leaves = [
        (_name("obs", path), _image(space, path, pixels) or _field(space, "obs", path))
        for path, space in _leaves(observation_space, ())
    ]
    if not leaves or len(dict(leaves)) < len(leaves):
        raise UserError(f"the observation space needs at least one part, each named differently: {observation_space}.")
    images = [leaf for _, leaf in leaves if leaf.picture]
    if not images and (pixels.size or pixels.grey):
        raise UserError(
            f"pixels.{'size' if pixels.size else 'grey'} is set, but there is no image in {observation_space}.\n"
            f"{WHAT_AN_IMAGE_IS}\n--pixels.render makes one from the rendered frames."
        )
    return Spec(
        observation=dict(leaves),
        action=_field(action_space, "action", ()),
        action_space=str(action_space),
        stack=pixels.stack or min(map(_usual_stack, images), default=1),
    )


def _usual_stack(image: Field) -> int:
    """An image with more planes than one frame has is taken to be a stack already."""
    return {(True, 3): 3, (False, 1): 4}.get((image.colour, image.shape[0]), 1)


def _image(space: Space[Any], path: Path, pixels: PixelsConfig) -> Field | None:
    """See WHAT_AN_IMAGE_IS. A fourth axis in front is the environment's own stack."""
    if not isinstance(space, spaces.Box) or not 2 <= len(shape := space.shape) <= 4:
        return None
    black, white = float(space.low.min()), float(space.high.max())
    channels_last = len(shape) > 2 and shape[-1] <= shape[-3]
    height, width = shape[-3:-1] if channels_last else shape[-2:]
    # A small table of numbers within ±1 is more often features than a picture.
    smallest = _SMALLEST_TABLE if len(shape) == 2 and white == 1 else _SMALLEST_IMAGE
    if (black, white) not in ((0, 255), (0, 1), (-1, 1)) or min(height, width) < smallest:
        return None
    if pixels.grey and channels_last and shape[-1] == 4:
        raise UserError(f"{_name('obs', path)} has 4 channels, which pixels.grey cannot read. Drop the alpha channel.")
    raw_colour = len(shape) > 2 and shape[-1 if channels_last else -3] == 3
    colour = raw_colour and not pixels.grey
    planes = math.prod(shape) // (height * width) // (3 if raw_colour and not colour else 1)
    if pixels.size or pixels.render or max(height, width) > _LARGEST_KEPT:
        height = width = pixels.size or DEFAULT_SIZE
    picture = Picture(
        raw_shape=shape, channels_last=channels_last, black=black, white=white, raw_colour=raw_colour, colour=colour
    )
    return Field(shape=(planes, height, width), dtype="uint8", path=path, picture=picture)


def _name(root: str, path: Path) -> str:
    return "/".join([root, *map(str, path)])


def _leaves(space: Space[Any], path: Path) -> Iterator[tuple[Path, Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    else:
        yield path, space


def _field(space: Space[Any], root: str, path: Path) -> Field:
    low: Any
    high: Any
    match space:
        case spaces.Box() if root == "obs":
            # Networks compute in float32 at best, so float64 would only double replay's size.
            return Field(
                shape=space.shape, dtype="float32" if space.dtype == np.float64 else str(space.dtype), path=path
            )
        case spaces.Box():
            low, high = space.low, space.high
        case spaces.MultiBinary() if root == "obs":
            return Field(shape=space.shape, dtype=str(space.dtype), path=path)
        case spaces.MultiBinary():
            low, high = np.zeros(space.shape), np.ones(space.shape)
        case spaces.Discrete():
            low, high = space.start, space.start + space.n - 1
        case spaces.MultiDiscrete():
            low, high = space.start, space.start + space.nvec - 1
        case _:
            raise UserError(
                f"{_name(root, path)} is a {type(space).__name__} space, which Volery cannot use there.\n"
                "Wrap the environment so that it is a Box, Discrete, MultiDiscrete or MultiBinary."
            )
    return Field(
        shape=space.shape,
        dtype=str(space.dtype),
        path=path,
        discrete=np.dtype(space.dtype).kind != "f",
        low=tuple(np.ravel(low).tolist()),
        high=tuple(np.ravel(high).tolist()),
    )
