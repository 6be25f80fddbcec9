"""From Gymnasium's spaces to a `Spec`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from volery.common.errors import UserError
from volery.common.spec import Field, Spec

Path = tuple[str | int, ...]


def describe(observation_space: Space[Any], action_space: Space[Any]) -> Spec:
    leaves = [(_name("obs", path), _field(space, "obs", path)) for path, space in _leaves(observation_space, ())]
    if not leaves or len(dict(leaves)) < len(leaves):
        raise UserError(f"the observation space needs at least one part, each named differently: {observation_space}.")
    return Spec(observation=dict(leaves), action=_field(action_space, "action", ()), action_space=str(action_space))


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
