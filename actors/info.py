"""Reading the chosen numbers out of a step's info."""

import difflib
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from volery.common.errors import UserError
from volery.common.metrics import SUCCESS_KEY
from volery.common.spec import Array, as_array

MAX_REWARD = float(np.finfo(np.float32).max)
_TYPO_CHECK_INTERVAL_STEPS, _TYPO_SIMILARITY = 200, 0.8

InfoEntry = tuple[int, str, float]
"""An env, a key and its value."""


class InfoReader:
    """Reads the numbers under `keys` and `rewards`, and the success flag, from each step's info.

    A value that is not a finite number is skipped. Under one of the keys in `rewards`, it raises ValueError instead.
    """

    def __init__(self, keys: Collection[str] = (), rewards: Collection[str] = ()) -> None:
        self._keys = tuple({SUCCESS_KEY, *keys, *rewards})
        self._reward_keys = rewards
        self._unseen, self._seen, self._calls = set(rewards), set[Any](), 0

    def read(self, info: Any, env: int) -> Iterator[InfoEntry]:
        if self._unseen:
            self._refuse_misspelt_reward(info)
        for key in self._keys if info else ():
            if key in info:
                yield from self._entry(env, key, info[key])

    def read_vector(self, info: Any, envs: Array) -> Iterator[InfoEntry]:
        """Reads a vector env's info, for the envs in the mask `envs`. Gymnasium marks those with `key` in `_key`."""
        if self._unseen:
            self._refuse_misspelt_reward(info)
        for key in self._keys if isinstance(info, Mapping) else ():
            if key in info:
                for env in np.flatnonzero(envs & info.get(f"_{key}", True)).tolist():
                    yield from self._entry(env, key, info[key][env])

    def _refuse_misspelt_reward(self, info: Any) -> None:
        """A reward may be rare, so a key that has not appeared yet is an error only if a similar key has."""
        self._seen.update(info if isinstance(info, Mapping) else ())
        self._unseen, self._calls = self._unseen - self._seen, self._calls + 1
        for key in sorted(self._unseen) if self._calls % _TYPO_CHECK_INTERVAL_STEPS == 0 else ():
            others = [other for other in self._seen - {*self._keys} if isinstance(other, str)]
            if close := difflib.get_close_matches(key, others, n=1, cutoff=_TYPO_SIMILARITY):
                raise UserError(
                    f"the reward key {key} has not appeared in any step's info. Did you mean {close[0]}?\n"
                    "If the name is right, give it as 0 in the steps that have no such reward."
                )

    def _entry(self, env: int, key: str, value: Any) -> Iterator[InfoEntry]:
        number = as_number(value)
        if key in self._reward_keys and (number is None or abs(number) > MAX_REWARD):
            raise ValueError(f"the reward info[{key!r}] is {value!r:.60}")
        if number is not None:
            yield env, key, number


def as_number(value: Any) -> float | None:
    """Returns None unless the value is a single finite number."""
    array = as_array(value) if isinstance(value, int | float) or hasattr(value, "__array__") else None
    if array is None or array.size != 1 or array.dtype.kind not in "biuf":
        return None
    return number if math.isfinite(number := float(array.item())) else None
