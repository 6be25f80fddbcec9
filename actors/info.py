"""Reading the chosen numbers out of a step's info."""

import difflib
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from volery.common.errors import UserError
from volery.common.metrics import SUCCESS_KEY
from volery.common.spec import Array, as_array

LARGEST_REWARD = float(np.finfo(np.float32).max)
_PATIENCE_STEPS, _LIKENESS = 200, 0.8

InfoEntry = tuple[int, str, float]
"""An env, a key and its value."""


class InfoReader:
    def __init__(self, keys: Collection[str] = (), rewards: Collection[str] = ()) -> None:
        """What is no number is passed over. Under a key in `rewards`, which is learned from, it raises ValueError."""
        self._keys = tuple({SUCCESS_KEY, *keys, *rewards})
        self._rewards = rewards
        self._unseen, self._seen, self._calls = set(rewards), set[Any](), 0

    def of_one(self, info: Any, env: int) -> Iterator[InfoEntry]:
        if self._unseen:
            self._refuse_misspelt(info)
        for key in self._keys if info else ():
            if key in info:
                yield from self._entry(env, key, info[key])

    def of_many(self, info: Any, envs: Array) -> Iterator[InfoEntry]:
        """From a vector env's, for the members in the mask `envs`. Gymnasium marks those with a key under `_key`."""
        if self._unseen:
            self._refuse_misspelt(info)
        for key in self._keys if isinstance(info, Mapping) else ():
            if key in info:
                for env in np.flatnonzero(envs & info.get(f"_{key}", True)).tolist():
                    yield from self._entry(env, key, info[key][env])

    def _refuse_misspelt(self, info: Any) -> None:
        """A reward may be rare, so one that has not come yet is a mistake only if a key much like it has."""
        self._seen.update(info if isinstance(info, Mapping) else ())
        self._unseen, self._calls = self._unseen - self._seen, self._calls + 1
        for key in sorted(self._unseen) if self._calls % _PATIENCE_STEPS == 0 else ():
            others = [other for other in self._seen - {*self._keys} if isinstance(other, str)]
            if close := difflib.get_close_matches(key, others, n=1, cutoff=_LIKENESS):
                raise UserError(
                    f"{key} is to be learned from, but no info has had it. Did you mean {close[0]}?\n"
                    "If the name is right, give it as 0 in the steps that have no such reward."
                )

    def _entry(self, env: int, key: str, value: Any) -> Iterator[InfoEntry]:
        found = as_number(value)
        if key in self._rewards and (found is None or abs(found) > LARGEST_REWARD):
            raise ValueError(f"the reward info[{key!r}] is {value!r:.60}")
        if found is not None:
            yield env, key, found


def as_number(value: Any) -> float | None:
    """None unless it is a single finite one."""
    array = as_array(value) if isinstance(value, int | float) or hasattr(value, "__array__") else None
    if array is None or array.size != 1 or array.dtype.kind not in "biuf":
        return None
    return found if math.isfinite(found := float(array.item())) else None
