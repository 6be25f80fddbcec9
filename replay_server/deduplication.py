"""Storing each distinct value of a column once, in memory and in the log: see `replay.deduplicate`."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from volery.common.chunk import Chunk
from volery.common.spec import Array, ArraySpec, as_array

_NUMBERS = "numbers:"


class DeduplicatedColumn:
    """Replaces an array in a ring buffer. Equal rows share their bytes, and rows that were never written are zeros."""

    def __init__(self, field: ArraySpec, count: int) -> None:
        self._field = field
        self._rows = np.full(count, None, object)
        self._values: dict[bytes, bytes] = {}
        self._uses: Counter[bytes] = Counter()

    @property
    def nbytes(self) -> int:
        return len(self._values) * self._field.nbytes

    def __setitem__(self, rows: slice | Array, values: Any) -> None:
        written = [self._values.setdefault(data, data) for data in _row_bytes(as_array(values))]
        self._uses.update(written)
        for data in filter(None, self._rows[rows].tolist()):
            self._uses[data] -= 1
            if not self._uses[data]:
                del self._uses[data], self._values[data]
        self._rows[rows] = np.array(written, object)

    def take(self, rows: Array, axis: int = 0) -> Array:
        zeros = bytes(self._field.nbytes)
        joined = bytearray().join(data or zeros for data in self._rows[rows].ravel().tolist())
        return np.frombuffer(joined, self._field.dtype).reshape(*rows.shape, *self._field.shape)


class SegmentValues:
    """The distinct values in one segment of the log. A chunk holds those that are new, and a number for each row.

    No segment refers to another, so the older ones can still be deleted. Use one object either to write or to read.
    """

    def __init__(self) -> None:
        self._written: dict[str, dict[bytes, int]] = {}
        self._read: dict[str, list[Array]] = {}

    def shorten(self, chunk: Chunk, columns: Collection[str]) -> Chunk:
        rows = dict(chunk.rows)
        for name in columns:
            known = self._written.setdefault(name, {})
            first_new = len(known)
            numbers = np.array([known.setdefault(data, len(known)) for data in _row_bytes(rows[name])], np.int64)
            distinct, first_rows = np.unique(numbers, return_index=True)
            rows |= {name: rows[name][first_rows[distinct >= first_new]], _NUMBERS + name: numbers}
        return replace(chunk, rows=rows)

    def restore(self, chunk: Chunk) -> Chunk:
        rows = dict(chunk.rows)
        for name in [key.removeprefix(_NUMBERS) for key in rows if key.startswith(_NUMBERS)]:
            (known := self._read.setdefault(name, [])).extend(rows[name])
            values = [known[number] for number in rows.pop(_NUMBERS + name)]
            rows[name] = np.array(values, rows[name].dtype).reshape(len(values), *rows[name].shape[1:])
        return replace(chunk, rows=rows)


def _row_bytes(column: Array) -> list[bytes]:
    return [row.tobytes() for row in column]
