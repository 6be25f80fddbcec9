"""The interquartile mean and its bootstrap interval (Agarwal et al., 2021)."""

from collections.abc import Sequence

import numpy as np

from volery.common.spec import Array

_RESAMPLES = 2_000
_BLOCK_VALUES = 1 << 20


def interquartile_mean(values: Array, axis: int = 0) -> Array:
    """Without the lowest and the highest quarter, rounded down. For fewer than four values it is the mean."""
    count = values.shape[axis]
    mean: Array = np.sort(values, axis).take(range(count // 4, count - count // 4), axis).mean(axis)
    return mean


def interval(strata: Sequence[Array]) -> Array:
    """The 95% interval of the interquartile mean of all rows, [2, ...]. Each stratum, [runs, ...], is drawn alone."""
    rng = np.random.default_rng(0)
    drawn = [rng.integers(len(rows), size=(_RESAMPLES, len(rows))) for rows in strata]
    block = max(1, _BLOCK_VALUES // sum(rows.size for rows in strata))  # all resamples at once take megabytes a run
    means = []
    for start in range(0, _RESAMPLES, block):
        samples = [rows[indices[start : start + block]] for rows, indices in zip(strata, drawn, strict=True)]
        means.append(interquartile_mean(np.concatenate(samples, axis=1), axis=1))
    return np.percentile(np.concatenate(means), [2.5, 97.5], axis=0)
