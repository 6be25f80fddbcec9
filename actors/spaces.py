"""From Gymnasium's spaces to a `Spec`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from volery.actors.config import PerKeyPixelsConfig, PixelsConfig
from volery.actors.images import DEFAULT_SIZE, default_stack, image_spec
from volery.common.errors import UserError
from volery.common.image import IMAGE_HELP, ImageSpec
from volery.common.spec import MASK_COLUMN, ArraySpec, Spec, keys_to_columns, normalize_dict_key

Path = tuple[str | int, ...]


def spec_from_spaces(observation_space: Space[Any], action_space: Space[Any], pixels: PixelsConfig) -> Spec:
    parts = [(column_name("obs", path), path, space) for path, space in leaf_spaces(observation_space)]
    parts = [part for part in parts if 0 not in (part[2].shape or ())]  # drop empty arrays, such as of 0 obstacles
    per_key = keys_to_columns(pixels.per_key, [name for name, _, _ in parts], "pixels.per_key")
    leaves = [(name, _observation_spec(space, path, pixels, per_key.get(name))) for name, path, space in parts]
    if not leaves or len(dict(leaves)) < len(leaves):
        raise UserError(
            f"the observation space needs at least one number, and a different name for each part: {observation_space}."
        )
    # A small grid is stacked like an image: it may be one, and a single frame shows no motion.
    stack = pixels.stack or min((default_stack(leaf) for _, leaf in leaves if leaf.picture), default=1)
    small = {name for name, leaf in leaves if leaf.picture and name not in per_key and _is_small(leaf.picture, pixels)}
    if any(leaf.picture and name not in small for name, leaf in leaves) or not (
        pixels.size or pixels.grey or pixels.render
    ):
        leaves = [
            (name, _array_spec(space, "obs", path) if name in small else leaf)
            for (name, leaf), (_, path, space) in zip(leaves, parts, strict=True)
        ]
    images = [leaf for _, leaf in leaves if leaf.picture]
    if not images and (pixels.size or pixels.grey):
        raise UserError(
            f"pixels.{'size' if pixels.size else 'grey'} is set, but there is no image in {observation_space}.\n"
            f"{IMAGE_HELP}\n--pixels.render makes one from the rendered frames."
        )
    if (action := action_spec(action_space)).discrete:
        _check_mask(dict(leaves), sum(action.choices), pixels)
    return Spec(
        observation=dict(leaves),
        action=action,
        action_space=str(action_space),
        stack=stack,
    )


def _is_small(picture: ImageSpec, pixels: PixelsConfig) -> bool:
    return min(picture.raw_size) < pixels.smallest_image


def _check_mask(leaves: dict[str, ArraySpec], choices: int, pixels: PixelsConfig) -> None:
    fix = f"Give one array, with a flag for each choice of each part of the action in turn: {choices} in all."
    if any(name.startswith(f"{MASK_COLUMN}/") for name in leaves):
        raise UserError(f"{MASK_COLUMN} has parts of its own.\n{fix}")
    if (mask := leaves.get(MASK_COLUMN)) and mask.size != choices:
        raise UserError(f"{MASK_COLUMN} has {mask.size} numbers.\n{fix}")
    if mask and pixels.action_repeat > 1:
        raise UserError(
            "a repeated action may have become forbidden by the action mask. Give --pixels.action-repeat 1."
        )


def action_spec(space: Space[Any]) -> ArraySpec:
    return _array_spec(space, "action", ())


def _observation_spec(
    space: Space[Any], path: Path, pixels: PixelsConfig, per_key: PerKeyPixelsConfig | None
) -> ArraySpec:
    name, size = column_name("obs", path), pixels.size or (DEFAULT_SIZE if pixels.render else None)
    config = PerKeyPixelsConfig(
        **{"size": size, "grey": pixels.grey} | (per_key.model_dump(exclude_none=True) if per_key else {})
    )
    image = image_spec(space, name, config)
    if per_key and per_key.image is not False and not image:
        raise UserError(f"pixels.per_key has settings for {name}, but {space} is not an image.\n{IMAGE_HELP}")
    if not image:
        return _array_spec(space, "obs", path)
    raw_dtype = None if image.dtype == space.dtype else str(space.dtype)
    return image.model_copy(update={"path": _normalize_path(path), "raw_dtype": raw_dtype})


def _normalize_path(path: Path) -> Path:
    keys = [normalize_dict_key(key) for key in path]
    if None in keys:
        raise UserError(
            f"the observation has the key {path[keys.index(None)]!r}, which cannot be stored with a policy.\n"
            "Name the parts of a Dict space with strings, integers or members of an Enum."
        )
    return tuple(key for key in keys if key is not None)


def column_name(root: str, path: Path) -> str:
    return "/".join([root, *map(str, path)])


def leaf_spaces(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaf_spaces(part, (*path, key))
    else:
        yield path, space


def _array_spec(space: Space[Any], root: str, path: Path) -> ArraySpec:
    low: Any
    high: Any
    match space:
        case spaces.Box() | spaces.MultiBinary() if root == "obs":
            return ArraySpec(shape=space.shape, dtype=str(space.dtype), path=_normalize_path(path))
        case spaces.Box():
            low, high = space.low, space.high
        case spaces.MultiBinary():
            low, high = np.zeros(space.shape), np.ones(space.shape)
        case spaces.Discrete():
            low, high = space.start, space.start + space.n - 1
        case spaces.MultiDiscrete():
            low, high = space.start, space.start + space.nvec - 1
        case _:
            raise UserError(
                f"{column_name(root, path)} is a {type(space).__name__} space, which Volery cannot use there.\n"
                "Wrap the environment so that it is a Box, Discrete, MultiDiscrete or MultiBinary."
            )
    return ArraySpec(
        shape=space.shape,
        dtype=str(space.dtype),
        path=_normalize_path(path),
        discrete=np.dtype(space.dtype).kind != "f",
        low=tuple(np.ravel(low).tolist()),
        high=tuple(np.ravel(high).tolist()),
    )
