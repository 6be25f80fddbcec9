"""Finding next observations that were made by shifting the observations, and so are wrong at an episode's end."""

import hashlib

import numpy as np

from volery.common.spec import Array, Columns
from volery.demos.steps import first_steps

_SIGNIFICANCE_LEVEL = 0.01
"""Final observations that match first ones are taken as shifted if the chance of that is below this."""


def continues(obs: Columns, next_obs: Columns) -> Array:
    """For each step but the last, whether the following one starts from its next observation."""
    equal = [obs[name][1:] == next_obs[name][:-1] for name in obs]
    return np.asarray(np.all([part.all(axis=tuple(range(1, part.ndim))) for part in equal], axis=0))


def find_shifted_ends(obs: Columns, next_obs: Columns, ends: Array, flagged: Array) -> Array:
    """True at the `ends` whose next observation came from a shift. Those not `flagged` are breaks in the data."""
    result = np.zeros(len(ends), bool)
    first, last = first_steps(ends), np.flatnonzero(ends)
    firsts, finals = _row_hashes(obs, first), _row_hashes(next_obs, last)
    padded = finals[-1] == _row_hashes(obs, last[-1:])[0] or not any(part[-1].any() for part in next_obs.values())
    if len(ends) == 1 or not (padded or np.isin(finals, firsts).any()):
        return result
    chance, moved = _last_transition_probabilities(obs, next_obs, ends), finals != _row_hashes(obs, last)

    # The whole array was shifted: each episode leads into the next, and the last row wraps around or is padding.
    filled = bool(finals[-1] == firsts[0] or padded)
    if (linked := finals[:-1] == firsts[1:]).all():
        # A lone episode may well end at zero or stand still, so padding is evidence only where no end is flagged.
        last_counts = finals[-1] == firsts[0] or (padded and not flagged.any())
        if chance[: None if last_counts else -1].prod() < _SIGNIFICANCE_LEVEL:
            result[last] = True
            result[-1] = filled or flagged[-1]
            return result
    # Each episode was rolled by itself.
    if (finals == firsts).all() and chance[moved].prod() < _SIGNIFICANCE_LEVEL:
        result[last] = moved
    # Only a part was shifted. Real numbers do not repeat by chance, so one match is enough. But a state that many
    # episodes share may be a fixed first and final one, so it counts only if most ends lead into the next episode.
    elif any(part.dtype.kind == "f" and (part[np.append(first, last)] % 1).any() for part in obs.values()):
        matches = _counts(finals, firsts)
        unique = (matches == 1) & (_counts(finals, finals) == 1)
        result[last] = moved & (chance == 0) & ((matches > 0) if 2 * linked.sum() > len(linked) else unique)
    return result


def _last_transition_probabilities(obs: Columns, next_obs: Columns, ends: Array) -> Array:
    """The probability of each episode's last transition, estimated from the transitions within episodes.

    It is 1 for constant observations, and 0 for a final observation that no such step reaches.
    """
    rows = np.arange(len(ends))
    before, after = _row_hashes(obs, rows), _row_hashes(next_obs, rows)
    if ends.all():  # episodes of one step show only how common each observation is
        return np.asarray(np.maximum(_counts(after, before) - 1, 0) / max(1, len(ends) - 1))
    pairs = 3 * before + after  # a hash of both that depends on their order
    made, left, reached = (_counts(ids[ends], ids[~ends]) for ids in (pairs, before, after))
    chances, still = (made + reached / np.count_nonzero(~ends)) / (left + 1), before == after
    # The observation that a step stays at has always been reached, which is no sign that steps ever stay.
    return np.asarray(chances if still[~ends].any() else chances * ~still[ends])


def _counts(ids: Array, among: Array) -> Array:
    """How often each of `ids` occurs in `among`."""
    among = np.sort(among)
    return np.asarray(np.searchsorted(among, ids, "right") - np.searchsorted(among, ids, "left"))


def _row_hashes(columns: Columns, rows: Array) -> Array:
    """A hash of each row, so that images are counted without another copy of them."""
    parts = list(columns.values())
    digests = (hashlib.blake2b(b"".join([part[row].tobytes() for part in parts]), digest_size=8) for row in rows)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), np.uint64)
