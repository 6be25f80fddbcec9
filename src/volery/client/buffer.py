"""The records that a client holds until the run has acknowledged them."""

import itertools
import threading
from collections import deque
from typing import NamedTuple

import msgpack

from volery.gateway import protocol

_USUAL_MESSAGE_BYTES = 1 << 20


class _Held(NamedTuple):
    data: bytes
    episode: int
    is_step: bool


class RecordBuffer:
    """A queue of packed records. The user's thread appends to it, and the link's thread sends and removes them."""

    def __init__(self, values_per_record: int) -> None:
        self.bytes = self.steps = 0
        """Of the records that it holds."""
        self.is_closed = False
        self._max_records = min(protocol.MAX_RECORDS, protocol.MAX_VALUES // (2 * values_per_record))
        self._records: deque[_Held] = deque()
        self._first_index, self._episode = 0, -1
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._records)

    def append(self, data: bytes, is_step: bool) -> bool:
        """Returns False if it is closed, and then drops the record."""
        with self._lock:
            if not self.is_closed:
                self._episode += not is_step
                self._records.append(_Held(data, self._episode, is_step))
                self.bytes, self.steps = self.bytes + len(data), self.steps + is_step
            return not self.is_closed

    def close(self) -> None:
        with self._lock:
            self.is_closed = True

    def message(self) -> tuple[bytes, bool]:
        """A `steps` message of the oldest records, and whether there are more than it holds."""
        with self._lock:
            oldest, count = list(itertools.islice(self._records, self._max_records)), len(self._records)
        sizes = itertools.accumulate(len(record.data) for record in oldest)
        sent = oldest[: max(1, sum(size <= _USUAL_MESSAGE_BYTES for size in sizes))]
        packer = msgpack.Packer()
        fields = {"type": "steps", "index": self._first_index, "episode": sent[0].episode, "prepared": True}
        parts = [packer.pack_map_header(len(fields) + 1), *map(packer.pack, itertools.chain(*fields.items()))]
        parts += [packer.pack("records"), packer.pack_array_header(len(sent)), *(record.data for record in sent)]
        return b"".join(parts), len(sent) < count

    def acknowledge(self, index: int) -> None:
        """Removes the records before this index."""
        with self._lock:
            while self._first_index < index:
                record, self._first_index = self._records.popleft(), self._first_index + 1
                self.bytes, self.steps = self.bytes - len(record.data), self.steps - record.is_step
