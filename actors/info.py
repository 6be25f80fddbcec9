"""Reading the chosen numbers out of a step's info."""

import difflib
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from volery.actors.interventions import InterventionKey
from volery.common.errors import UserError
from volery.common.metrics import SUCCESS_KEY
from volery.common.spec import Array, Columns, as_array

MAX_REWARD = float(np.finfo(np.float32).max)
_TYPO_CHECK_INTERVAL_STEPS, _TYPO_SIMILARITY = 200, 0.8


class InfoReader:
    """Reads the numbers under `keys` and `rewards`, and the success flag, from each step's info.

    A value that is not a finite number counts as missing. Under a key in `rewards`, it makes the step invalid.
    """

    def __init__(
        self, keys: Collection[str] = (), rewards: Collection[str] = (), interventions: InterventionKey | None = None
    ) -> None:
        self._interventions = interventions
        self.reward_keys = rewards
        self._keys = tuple({SUCCESS_KEY, *keys, *rewards})
        self._unseen, self._seen, self._calls = set(rewards), set[Any](), 0

    def keys_in(self, info: Any) -> list[str]:
        if self._unseen:
            self._refuse_misspelt_reward(info)
        return [key for key in self._keys if key in info] if isinstance(info, Mapping) else []

    def read(self, info: Any) -> dict[str, float]:
        """Reads one environment's info. Raises ValueError for an invalid reward or executed action."""
        numbers = self._interventions.read(info) if self._interventions else {}
        for key in self.keys_in(info):
            number = as_number(info[key])
            if key in self.reward_keys and (number is None or abs(number) > MAX_REWARD):
                raise ValueError(f"the reward info[{key!r}] is {info[key]!r:.60}")
            if number is not None:
                numbers[key] = number
        return numbers

    def read_vector(self, info: Any, envs: Array) -> Columns:
        """Reads a vector env's info, for the envs in the mask `envs`. Gymnasium marks those with `key` in `_key`.

        A missing number is NaN, and an invalid reward is infinite.
        """
        columns = self._interventions.read_vector(info, envs) if self._interventions else {}
        for key in self.keys_in(info):
            numbers = as_numbers(info[key], len(envs))
            is_reward = key in self.reward_keys
            is_valid = abs(numbers) <= MAX_REWARD if is_reward else np.isfinite(numbers)
            is_present = envs & as_array(info.get(f"_{key}", True))
            columns[key] = np.where(is_present, np.where(is_valid, numbers, np.inf if is_reward else np.nan), np.nan)
        return columns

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


def as_number(value: Any) -> float | None:
    """Returns None unless the value is a single finite number."""
    array = as_array(value) if isinstance(value, int | float) or hasattr(value, "__array__") else None
    if array is None or array.size != 1 or array.dtype.kind not in "biuf":
        return None
    return number if math.isfinite(number := float(array.item())) else None


def as_numbers(values: Any, count: int) -> Array:
    """One number for each env, or NaN. A single number holds for all of them."""
    array = np.fromiter(values, object) if isinstance(values, list | tuple) else as_array(values)
    if array.size not in (1, count) or array.dtype.kind not in "biufO":
        return np.full(count, np.nan)
    if array.dtype.kind == "O":
        array = np.array([as_number(value) for value in array.flat], float)
    return np.broadcast_to(array.astype(float).ravel(), count)
