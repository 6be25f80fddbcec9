"""Reading the chosen numbers out of a step's info."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from volery.common.spec import Array

Entry = tuple[int, str, float]
"""An env, a key and its value."""


def of_one(info: Any, keys: Sequence[str], env: int) -> Iterator[Entry]:
    for key in keys if info else ():
        if key in info and (value := _number(info[key])) is not None:
            yield env, key, value


def of_many(info: Any, keys: Sequence[str], envs: Array) -> Iterator[Entry]:
    """From a vector env's, for the members in the mask `envs`. Gymnasium marks those that have a key under `_key`."""
    for key in keys if isinstance(info, Mapping) else ():
        if key in info:
            for env in np.flatnonzero(envs & info.get(f"_{key}", True)).tolist():
                if (value := _number(info[key][env])) is not None:
                    yield env, key, value


def _number(value: Any) -> float | None:
    array = np.asarray(value) if isinstance(value, int | float) or hasattr(value, "__array__") else None
    if array is None or array.size != 1 or array.dtype.kind not in "biuf":
        return None
    return number if math.isfinite(number := float(array.item())) else None
