"""Gymnasium's spaces as plain data, for runs that have no environment to ask. docs/protocol.md has the format."""

import json
import math
from typing import Annotated, Any, Literal

import numpy as np
from gymnasium import Space, spaces
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from volery.common.spec import normalize_dict_key

Spaces = tuple[Space[Any], Space[Any]]
"""An observation space and an action space."""

MAX_DESCRIPTION_BYTES = 500_000
_MAX_DEPTH, _MAX_PARTS = 8, 256
_MAX_OBSERVATION_NUMBERS, _MAX_DISCRETE_NUMBERS = 8 << 20, 1 << 16  # the second is also for actions
_MAX_CHOICES = 1 << 24

_Dtype = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64"
]
_Shape = Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=8)]
_Choices = Annotated[int, Field(ge=1, le=_MAX_CHOICES)]
_Start = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]


class _Description(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Box(_Description):
    type: Literal["Box"]
    shape: _Shape
    dtype: _Dtype = "float32"
    low: int | float | list[int | float] = -math.inf
    high: int | float | list[int | float] = math.inf


class _Discrete(_Description):
    type: Literal["Discrete"]
    n: _Choices
    start: _Start = 0
    dtype: _Dtype = "int64"


class _MultiDiscrete(_Description):
    type: Literal["MultiDiscrete"]
    shape: _Shape
    nvec: list[_Choices]
    start: _Start | list[_Start] = 0
    dtype: _Dtype = "int64"


class _MultiBinary(_Description):
    type: Literal["MultiBinary"]
    shape: _Shape


class _Nested(_Description):
    type: Literal["Dict", "Tuple"]
    spaces: Annotated[list[Any], Field(max_length=_MAX_PARTS)]


_Leaf = _Box | _Discrete | _MultiDiscrete | _MultiBinary
_TYPES: dict[str, type[_Leaf | _Nested]] = {"Box": _Box, "Discrete": _Discrete, "MultiDiscrete": _MultiDiscrete}
_TYPES |= {"MultiBinary": _MultiBinary, "Dict": _Nested, "Tuple": _Nested}


def describe_spaces(observation_space: Space[Any], action_space: Space[Any]) -> dict[str, Any]:
    """Raises ValueError for a space that cannot be described."""
    return {"observation_space": _describe(observation_space), "action_space": _describe(action_space)}


def spaces_to_json(observation_space: Space[Any], action_space: Space[Any]) -> str:
    return json.dumps(describe_spaces(observation_space, action_space))


def spaces_from_json(text: str) -> Spaces:
    """Raises ValueError."""
    if len(text) > MAX_DESCRIPTION_BYTES:
        raise ValueError(f"the spaces take more than {MAX_DESCRIPTION_BYTES:,} bytes as JSON")
    try:
        described = json.loads(text)
    except (ValueError, RecursionError):
        described = None
    if not isinstance(described, dict) or described.keys() != {"observation_space", "action_space"}:
        raise ValueError("the spaces must be a JSON object with an observation_space and an action_space")
    return parse_spaces(**described)


def parse_spaces(observation_space: Any, action_space: Any) -> Spaces:
    """Raises ValueError for a wrong description, and for one that is too large, before anything of its size is made."""
    return (
        _Parser("observation_space", _MAX_OBSERVATION_NUMBERS).parse(observation_space),
        _Parser("action_space", _MAX_DISCRETE_NUMBERS).parse(action_space),
    )


def integer_range(dtype: Any) -> tuple[int, int]:
    return (0, 1) if np.dtype(dtype).kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _describe(space: Space[Any]) -> dict[str, Any]:
    def bound(values: Any) -> Any:
        flat = np.ravel(values).astype(int) if space.dtype == bool else np.ravel(values)
        return flat[0].item() if len(flat) and (flat == flat[0]).all() else flat.tolist()

    shape, dtype = list(space.shape or ()), str(space.dtype)
    match space:
        case spaces.Box():
            return {"type": "Box", "shape": shape, "dtype": dtype, "low": bound(space.low), "high": bound(space.high)}
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
        case spaces.MultiDiscrete():
            nvec = space.nvec.ravel().tolist()
            return {"type": "MultiDiscrete", "shape": shape, "nvec": nvec, "start": bound(space.start), "dtype": dtype}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "shape": shape}
        case spaces.Dict():
            return {"type": "Dict", "spaces": [[normalize_dict_key(key), _describe(x)] for key, x in space.items()]}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [_describe(part) for part in space]}
    raise ValueError(f"{space!r:.100} is not a Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple of Gymnasium")


class _Parser:
    """Reads one space, and counts its parts and numbers against the limits."""

    def __init__(self, name: str, max_numbers: int) -> None:
        self._name, self._max_numbers = name, max_numbers
        self._parts = self._numbers = self._discrete_numbers = 0

    def parse(self, description: Any) -> Space[Any]:
        try:
            with np.errstate(all="ignore"):
                return self._space(description, 0)
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{self._name} is not valid: {first['loc'][0]!r:.40}: {first['msg']}") from None
        except (ValueError, TypeError, OverflowError, AssertionError) as error:  # Gymnasium's own checks
            raise ValueError(f"{self._name} is not valid: {error!s:.200}") from None

    def _space(self, description: Any, depth: int) -> Space[Any]:
        self._parts += 1
        if depth > _MAX_DEPTH or self._parts > _MAX_PARTS:
            raise ValueError(f"it has more than {_MAX_PARTS} parts or {_MAX_DEPTH} levels")
        if not isinstance(description, dict) or description.get("type") not in tuple(_TYPES):
            raise ValueError(f"each space must be a map whose type is one of {', '.join(_TYPES)}")
        given = _TYPES[description["type"]].model_validate(description)
        if not isinstance(given, _Nested):
            return self._leaf(given)
        if given.type == "Tuple":
            return spaces.Tuple([self._space(part, depth + 1) for part in given.spaces])
        if not all(isinstance(pair, list) and len(pair) == 2 and type(pair[0]) in (str, int) for pair in given.spaces):
            raise ValueError("the spaces of a Dict must be [key, space] pairs, with strings or integers as keys")
        if len(dict(given.spaces)) < len(given.spaces):
            raise ValueError("a Dict has a key twice")
        return spaces.Dict([(key, self._space(part, depth + 1)) for key, part in given.spaces])

    def _leaf(self, given: _Leaf) -> Space[Any]:
        shape = () if isinstance(given, _Discrete) else tuple(given.shape)
        self._numbers += (size := math.prod(shape))
        self._discrete_numbers += size * isinstance(given, _MultiDiscrete)
        if self._numbers > self._max_numbers or self._discrete_numbers > _MAX_DISCRETE_NUMBERS:
            raise ValueError(f"it has more than {self._max_numbers:,} numbers, or {_MAX_DISCRETE_NUMBERS:,} categories")

        def shaped(values: Any) -> Any:
            return np.reshape(values, shape) if isinstance(values, list) else values

        if isinstance(given, _MultiBinary):
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        dtype: Any = np.dtype(given.dtype).type
        if isinstance(given, _Box):
            low, high = (shaped(x) for x in (given.low, given.high))
            if np.dtype(dtype).kind != "f":
                lowest, highest = integer_range(dtype)
                low, high = (low if given.low != -math.inf else lowest), (high if given.high != math.inf else highest)
            else:  # or Gymnasium would warn that their precision is lowered
                low, high = (np.full(shape, x, dtype) for x in (low, high))
            return spaces.Box(low, high, shape, dtype)
        if isinstance(given, _Discrete):
            return spaces.Discrete(given.n, start=given.start, dtype=dtype)
        return spaces.MultiDiscrete(shaped(given.nvec), dtype, start=np.broadcast_to(shaped(given.start), shape))
