"""Reading the chosen numbers out of a step's info."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from volery.common.episode import SUCCESS_KEY
from volery.common.spec import Array, as_array

LARGEST_REWARD = float(np.finfo(np.float32).max)

Entry = tuple[int, str, float]
"""An env, a key and its value."""


class InfoReader:
    def __init__(self, keys: Collection[str] = (), rewards: Collection[str] = ()) -> None:
        """What is no number is passed over. Under a key in `rewards`, which is learned from, it raises ValueError."""
        self._keys = tuple({SUCCESS_KEY, *keys, *rewards})
        self._rewards = rewards

    def of_one(self, info: Any, env: int) -> Iterator[Entry]:
        for key in self._keys if info else ():
            if key in info:
                yield from self._entry(env, key, info[key])

    def of_many(self, info: Any, envs: Array) -> Iterator[Entry]:
        """From a vector env's, for the members in the mask `envs`. Gymnasium marks those with a key under `_key`."""
        for key in self._keys if isinstance(info, Mapping) else ():
            if key in info:
                for env in np.flatnonzero(envs & info.get(f"_{key}", True)).tolist():
                    yield from self._entry(env, key, info[key][env])

    def _entry(self, env: int, key: str, value: Any) -> Iterator[Entry]:
        found = number(value)
        if key in self._rewards and (found is None or abs(found) > LARGEST_REWARD):
            raise ValueError(f"the reward info[{key!r}] is {value!r:.60}")
        if found is not None:
            yield env, key, found


def number(value: Any) -> float | None:
    """None unless it is a single finite one."""
    array = as_array(value) if isinstance(value, int | float) or hasattr(value, "__array__") else None
    if array is None or array.size != 1 or array.dtype.kind not in "biuf":
        return None
    return found if math.isfinite(found := float(array.item())) else None
