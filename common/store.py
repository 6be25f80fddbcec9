"""The key-value store through which roles and the supervisor talk: its protocol, the embedded one, and its client."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

from volery.common.settings import JsonModel

R = TypeVar("R", bound=JsonModel)

_SERIAL_DIGITS = 12

REDIS_VARIABLE = "VOLERY_REDIS"
"""The environment variable for the Redis URL. It keeps a password out of commands, and the logs that repeat them."""


class StoreUnavailable(Exception):
    """The store cannot be reached at the moment."""


class Store(Protocol):
    """A key-value store for small values, where the latest write wins. It may lose its data or roll back at any
    time."""

    def exchange(self, reads: Sequence[str], writes: Mapping[str, bytes | None]) -> list[bytes | None]:
        """In one atomic round trip, read some keys and then write others. Writing None deletes."""

    def close(self) -> None:
        """Drop everything that the run stored."""


class StoreClient:
    """A local cache of the store. Roles post and read without blocking, and the runtime calls `sync` between steps.

    A client counts its syncs in the store. If it finds another count there, the store has lost data, so the client
    posts everything again. Until then readers ignore the stale values, as each record carries a serial number.
    """

    def __init__(self, store: Store, name: str) -> None:
        self.needs_sync = True
        """True if somebody is waiting for what the next sync sends or fetches."""
        self._store = store
        self._marker = marker_key(name)
        self._syncs = 0
        self._serials = itertools.count(1)
        self._records: dict[str, bytes] = {}
        self._sent_with_every_post: set[str] = set()
        self._posted: dict[str, bytes] = {}
        self._unsent: dict[str, bytes | None] = {}
        self._watched: dict[str, bytes | None] = {}
        self._parsed: dict[str, JsonModel] = {}
        self._to_fetch: list[str] = []
        self._fetched: dict[str, bytes | None] = {}

    def post(self, key: str, value: bytes | JsonModel, send_with_every_post: bool = False) -> None:
        """Queues a write for the next sync. Others read a record with `watch`, and bytes with `fetch`.

        With `send_with_every_post`, the value is sent again with every later post, so that the store never holds a
        later post together with an older value of this key.
        """
        if isinstance(value, JsonModel):
            if (text := value.model_dump_json(serialize_as_any=True).encode()) == self._records.get(key):
                return
            self._records[key], value = text, b"%0*d" % (_SERIAL_DIGITS, next(self._serials)) + text
        if send_with_every_post:
            self._sent_with_every_post.add(key)
        if self._posted.get(key) != value:
            self._posted[key] = value
            self._unsent |= {each: self._posted[each] for each in (key, *self._sent_with_every_post)}
            self.needs_sync = True

    def remove(self, key: str) -> None:
        """Delete a key from the store, and stop watching it."""
        for table in (self._posted, self._records, self._watched, self._parsed):
            table.pop(key, None)
        self._unsent[key] = None

    def watch(self, key: str, record_type: type[R]) -> R | None:
        """The latest value seen under `key`, which every sync reads from now on."""
        if key not in self._watched:
            self._watched[key] = None
            self.needs_sync = True
        if key not in self._parsed and (data := self._watched[key]) is not None:
            self._parsed[key] = record_type.model_validate_json(data[_SERIAL_DIGITS:])
        value = self._parsed.get(key)
        return value if isinstance(value, record_type) else None

    def fetch(self, key: str) -> bytes | None:
        """Read a large value once: the first call asks for it, and a call after the next sync gets it."""
        if (data := self._fetched.get(key)) is None and key not in self._to_fetch:
            self._to_fetch.append(key)
            self.needs_sync |= key not in self._fetched  # it was not there just now, so there is no hurry
        self._fetched.pop(key, None)
        return data

    def sync(self) -> None:
        """Raises StoreUnavailable, after which nothing is lost and a later sync tries again."""
        self.needs_sync = False
        reads = [*self._watched, *self._to_fetch]
        expected, self._syncs = b"%d" % self._syncs, self._syncs + 1
        try:
            writes = {**self._unsent, self._marker: b"%d" % self._syncs}
            marker, *values = self._store.exchange([self._marker, *reads], writes)
        except StoreUnavailable:
            self._unsent |= self._posted  # the reply that was lost may have shown that the store has rolled back
            raise
        resend = {key: data for key, data in self._posted.items() if marker != expected and key not in self._unsent}
        self._unsent, self.needs_sync = dict(resend), bool(resend)
        found = dict(zip(reads, values, strict=True))
        if self._to_fetch:
            self._fetched, self._to_fetch = {key: found[key] for key in self._to_fetch}, []
        for key, old in self._watched.items():
            if (new := found[key]) and (old is None or new[:_SERIAL_DIGITS] > old[:_SERIAL_DIGITS]):
                self._watched[key] = new
                self._parsed.pop(key, None)


def marker_key(name: str) -> str:
    return f"present/{name}"


class MemoryStore:
    """A `Store` in this process's memory."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def exchange(self, reads: Sequence[str], writes: Mapping[str, bytes | None]) -> list[bytes | None]:
        found = [self._values.get(key) for key in reads]
        for key, value in writes.items():
            if value is None:
                self._values.pop(key, None)
            else:
                self._values[key] = value
        return found

    def close(self) -> None:
        self._values.clear()
