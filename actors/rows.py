"""From what environments did to the rows that shards store. `volery.common.chunk` describes them."""

import numpy as np

from volery.actors.vector import Outcome
from volery.common.chunk import concatenate
from volery.common.spec import Array, Columns


class RowWriter:
    def __init__(self, count: int) -> None:
        self._envs = np.arange(count, dtype=np.uint16)
        self._index = np.zeros(count, np.int64)

    def rows(self, outcome: Outcome, actions: Array, version: int) -> Columns:
        """The steps of one vector step, and after them the `first` rows of the episodes that began."""
        count = len(self._envs)
        steps = {
            **outcome.reached,
            "action": actions,
            "reward": outcome.reward.astype(np.float32),
            "terminated": outcome.terminated,
            "truncated": outcome.truncated,
            "version": np.full(count, version, np.int64),
            "env": self._envs,
            "index": self._index,
            "first": np.zeros(count, bool),
            "counted": outcome.stepped,
        }
        self._index = self._index + outcome.stepped
        if outcome.stepped.all() and not outcome.began.any():
            return steps
        resets = {name: np.zeros_like(column) for name, column in steps.items()}
        resets |= {**outcome.obs, "env": self._envs, "index": self._index, "first": outcome.began}
        self._index = self._index + outcome.began
        return concatenate([select(steps, outcome.stepped), select(resets, outcome.began)])


def select(rows: Columns, which: Array | slice) -> Columns:
    return {name: column[which] for name, column in rows.items()}


def as_context(rows: Columns) -> Columns:
    return rows | {"counted": np.zeros_like(rows["counted"])}
