"""The spaces of demonstrations, for an offline run that has no environment."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from volery.actors.space_descriptions import Spaces, integer_range
from volery.common.errors import UserError
from volery.common.locations import on_disk
from volery.common.spec import MASK_KEY, Array, ArraySpec, Columns, Spec
from volery.demos import minari
from volery.demos.arrays import read_arrays
from volery.demos.file import Demos
from volery.demos.load import holds_arrays, naming_source

_Path = tuple[str | int, ...]


def spaces_of(source: str) -> Spaces:
    """A recording and a Minari dataset state their spaces. Those of NumPy arrays follow from the values."""
    with naming_source(source), on_disk(source) as path:
        if folder := minari.data_folder(source, path):
            return minari.stated_spaces(folder)
        if holds_arrays(path):
            return _of_arrays(read_arrays(path))
        return _of_spec(Demos.read(path).spec)


def _of_spec(spec: Spec) -> Spaces:
    return _nested({leaf.path: _of_leaf(leaf) for leaf in spec.observation.values()}), _of_leaf(spec.action)


def _of_leaf(leaf: ArraySpec) -> Space[Any]:
    dtype: Any = np.dtype(leaf.raw_dtype or leaf.dtype).type
    if leaf.picture:
        return spaces.Box(leaf.picture.black, leaf.picture.white, leaf.raw_shape, dtype)
    if not leaf.low:
        return _unbounded(leaf.shape, dtype)
    low, high = (np.array(bound, dtype).reshape(leaf.shape) for bound in (leaf.low, leaf.high))
    if not leaf.discrete:
        return spaces.Box(low, high, dtype=dtype)
    if leaf.shape:
        return spaces.MultiDiscrete(high - low + 1, dtype, start=low)
    return spaces.Discrete(leaf.choices[0], start=int(low), dtype=dtype)


def _of_arrays(arrays: Columns) -> Spaces:
    """The actions' bounds are their lowest and highest values, so the policy never goes where the data has not."""
    columns = {name: column for name, column in arrays.items() if name.partition("/")[0] == "obs"}
    if not columns or not len(action := arrays.get("action", np.zeros(0))):
        raise UserError(f"it needs states and actions; it has {', '.join(arrays) or 'nothing that is known'}.")
    for name, column in (columns | {"action": action}).items():
        if column.dtype.kind not in "biuf" or not np.isfinite(column).all():
            raise UserError(f"its {name} must hold numbers, with no NaN or infinity.")
    action = action.astype(np.float32 if action.dtype.kind == "f" else np.int64)
    action = action[:, None] if action.ndim == 1 and action.dtype.kind == "f" else action
    low, high = (tuple(bound.ravel().tolist()) for bound in (action.min(axis=0), action.max(axis=0)))
    leaf = ArraySpec(
        shape=action.shape[1:], dtype=action.dtype.name, discrete=action.dtype.kind != "f", low=low, high=high
    )
    if leaf.discrete and (mask := columns.get(f"obs/{MASK_KEY}")) is not None and leaf.size == 1:
        leaf = leaf.model_copy(update={"low": (0,), "high": (mask[0].size - 1,)})
    return _nested({tuple(name.split("/")[1:]): _of_column(x) for name, x in columns.items()}), _of_leaf(leaf)


def _of_column(column: Array) -> Space[Any]:
    return _unbounded(column.shape[1:], column.dtype.type)


def _unbounded(shape: tuple[int, ...], dtype: Any) -> Space[Any]:
    """For bytes that is 0 to 255, which makes a large enough grid of them an image."""
    low, high = (-np.inf, np.inf) if np.dtype(dtype).kind == "f" else integer_range(dtype)
    return spaces.Box(low, high, shape, dtype)


def _nested(leaves: dict[_Path, Space[Any]]) -> Space[Any]:
    if () in leaves:
        return leaves[()]
    keys = dict.fromkeys(path[0] for path in leaves)
    parts: list[Any] = [(key, _nested({path[1:]: x for path, x in leaves.items() if path[0] == key})) for key in keys]
    return spaces.Dict(parts)
