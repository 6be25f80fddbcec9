"""Noticing observations that their own space's dtype is too coarse for."""

from typing import Any

import numpy as np

from volery.common.errors import UserError
from volery.common.spec import Array, Spec, as_array, leaf_of

_OBSERVATIONS = 100
_LARGE = 1e4  # smaller values that hardly move are more often a solver's jitter
_NOISE = 1e-11  # of the value: what float64 arithmetic leaves on a constant
_MOST_ERROR = 0.25  # of the standard deviation


class RoundingCheck:
    """A Box is float32 unless it says otherwise, and environments often return float64 all the same."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._seen: dict[str, list[Array]] = {
            name: [] for name, leaf in spec.observation.items() if leaf.dtype == "float32" and not leaf.raw_dtype
        }

    def add(self, observation: Any) -> None:
        """One that fits its space, or a batch. Only the first hundred are looked at."""
        for name in tuple(self._seen):
            leaf = self._spec.observation[name]
            raw = as_array(leaf_of(observation, leaf.path))
            self._seen[name].append(raw.reshape(-1, leaf.size).astype(float))
            if raw.dtype == leaf.dtype or sum(map(len, self._seen[name])) >= _OBSERVATIONS:
                _refuse_if_lost(name, np.concatenate(self._seen.pop(name)))


def _refuse_if_lost(name: str, values: Array) -> None:
    size, deviation = np.abs(values).mean(axis=0), values.std(axis=0)
    error = (values.astype(np.float32) - values).std(axis=0)
    if (lost := (size > _LARGE) & (deviation > _NOISE * size) & (error > _MOST_ERROR * deviation)).any():
        at = int(lost.argmax())
        raise UserError(
            f"{name} varies by {deviation[at]:.2g} around {values[:, at].mean():,.0f} at index {at}, which float32, "
            "the dtype of its space, rounds away.\nGive that Box dtype=np.float64."
        )
