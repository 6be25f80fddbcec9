"""The interquartile mean and its bootstrap interval (Agarwal et al., 2021), and Atari's scores to normalise by."""

from collections.abc import Sequence

import numpy as np

from volery.common.spec import Array

_RESAMPLES = 2_000
_BLOCK_VALUES = 1 << 20


def interquartile_mean(values: Array, axis: int = 0) -> Array:
    """The mean without the lowest and highest quarter, rounded down. Of fewer than four values, none is dropped."""
    count = values.shape[axis]
    mean: Array = np.sort(values, axis).take(range(count // 4, count - count // 4), axis).mean(axis)
    return mean


def interval(strata: Sequence[Array]) -> Array:
    """The 95% stratified bootstrap interval of the interquartile mean, [2, ...]. Each stratum is [runs, ...]."""
    rng = np.random.default_rng(0)
    drawn = [rng.integers(len(rows), size=(_RESAMPLES, len(rows))) for rows in strata]
    block = max(1, _BLOCK_VALUES // sum(rows.size for rows in strata))  # all resamples at once take megabytes a run
    means = []
    for start in range(0, _RESAMPLES, block):
        samples = [rows[indices[start : start + block]] for rows, indices in zip(strata, drawn, strict=True)]
        means.append(interquartile_mean(np.concatenate(samples, axis=1), axis=1))
    return np.percentile(np.concatenate(means), [2.5, 97.5], axis=0)


def difference_interval(scores: Sequence[float], others: Sequence[float] | float) -> tuple[float, float] | None:
    """The 95% interval of the difference of the means, by Welch's t-test. None with fewer than two seeds of a variant.

    A bootstrap would be far too narrow for a few seeds. `others` is one number for a baseline, which has no seeds.
    """
    from scipy import stats

    samples = [scores] if isinstance(others, float) else [scores, others]
    if min(map(len, samples)) < 2:
        return None
    variances = [float(np.var(each, ddof=1)) / len(each) for each in samples]
    difference, margin = float(np.mean(scores) - np.mean(others)), 0.0
    if total := sum(variances):
        freedom = 1 / sum((x / total) ** 2 / (len(each) - 1) for x, each in zip(variances, samples, strict=True))
        margin = float(stats.t.ppf(0.975, freedom)) * total**0.5
    return difference - margin, difference + margin


RANDOM_AND_HUMAN = {
    "ALE/Alien-v5": (227.8, 7127.7),
    "ALE/Amidar-v5": (5.8, 1719.5),
    "ALE/Assault-v5": (222.4, 742.0),
    "ALE/Asterix-v5": (210.0, 8503.3),
    "ALE/BankHeist-v5": (14.2, 753.1),
    "ALE/BattleZone-v5": (2360.0, 37187.5),
    "ALE/Boxing-v5": (0.1, 12.1),
    "ALE/Breakout-v5": (1.7, 30.5),
    "ALE/ChopperCommand-v5": (811.0, 7387.8),
    "ALE/CrazyClimber-v5": (10780.5, 35829.4),
    "ALE/DemonAttack-v5": (152.1, 1971.0),
    "ALE/Freeway-v5": (0.0, 29.6),
    "ALE/Frostbite-v5": (65.2, 4334.7),
    "ALE/Gopher-v5": (257.6, 2412.5),
    "ALE/Hero-v5": (1027.0, 30826.4),
    "ALE/Jamesbond-v5": (29.0, 302.8),
    "ALE/Kangaroo-v5": (52.0, 3035.0),
    "ALE/Krull-v5": (1598.0, 2665.5),
    "ALE/KungFuMaster-v5": (258.5, 22736.3),
    "ALE/MsPacman-v5": (307.3, 6951.6),
    "ALE/Pong-v5": (-20.7, 14.6),
    "ALE/PrivateEye-v5": (24.9, 69571.3),
    "ALE/Qbert-v5": (163.9, 13455.0),
    "ALE/RoadRunner-v5": (11.5, 7845.0),
    "ALE/Seaquest-v5": (68.4, 42054.7),
    "ALE/UpNDown-v5": (533.4, 11693.2),
}
"""The scores of a random agent and of a human on the Atari 100k games."""
