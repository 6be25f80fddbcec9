"""From what environments did to the rows that shards store. `volery.common.chunk` describes them."""

from collections.abc import Mapping

import numpy as np

from volery.actors.outcome import Outcome
from volery.common.chunk import MAX_ENVS
from volery.common.replay import INFO, POSITION, STREAM
from volery.common.spec import Array, Columns, Field


class RowWriter:
    def __init__(self, count: int, extras: Mapping[str, Field] | None = None, incarnation: int = 0) -> None:
        self._extras = extras or {}
        self._streams = incarnation * MAX_ENVS + np.arange(count)
        self._envs = np.arange(count, dtype=np.uint16)
        self._index = np.zeros(count, np.int64)
        self._not_first = np.zeros(count, bool)
        self._versions = np.zeros(count, np.int64)

    def rows(self, outcome: Outcome, actions: Array, version: int, from_policy: Columns | None = None) -> Columns:
        """The steps of one vector step, and after them the `first` rows of the episodes that began."""
        count = len(self._envs)
        if self._versions[0] != version:
            self._versions = np.full(count, version, np.int64)
        steps = {
            **outcome.reached,
            "action": actions,
            "reward": outcome.reward.astype(np.float32),
            "terminated": outcome.terminated,
            "truncated": outcome.truncated,
            "version": self._versions,
            "env": self._envs,
            "index": self._index,
            "first": self._not_first,
            "counted": outcome.stepped,
        }
        if self._extras:
            steps |= self._extra_columns(outcome, from_policy or {})
        self._index = self._index + outcome.stepped
        if np.count_nonzero(outcome.stepped) == count and not np.count_nonzero(outcome.began):  # quicker than all, any
            return steps
        began, stepped = outcome.began.nonzero()[0], outcome.stepped.nonzero()[0]
        known = {**outcome.obs, "env": self._envs, "index": self._index, "first": outcome.began}
        self._index = self._index + outcome.began
        order = np.concatenate([stepped, began])
        rows = {name: column.take(order, 0) for name, column in steps.items()}
        for name, column in rows.items():
            column[len(stepped) :] = known[name].take(began, 0) if name in known else 0
        return rows

    def _extra_columns(self, outcome: Outcome, from_policy: Columns) -> Columns:
        known = from_policy | {STREAM: self._streams, POSITION: self._index}
        columns = {
            name: known[name] if name in known else field.zeros(len(self._envs)) for name, field in self._extras.items()
        }
        for env, key, value in outcome.info:
            if INFO + key in columns:
                columns[INFO + key][env] = value
        return columns


def select(rows: Columns, which: Array | slice) -> Columns:
    return {name: column[which] for name, column in rows.items()}


def as_context(rows: Columns) -> Columns:
    return rows | {"counted": np.zeros_like(rows["counted"])}
