"""How any process of a run reaches its store and its shards."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from volery.common import machine
from volery.common.replay import Shard
from volery.common.store import MemoryStore, Store, StoreUnavailable
from volery.runtime.shard_server import ShardHandle

_STORE_TIMEOUT_SECONDS = 5.0


class MemoryStoreActor(MemoryStore):
    """The embedded store, as a Ray actor."""

    def __init__(self) -> None:
        super().__init__()
        machine.keep_freed_memory()  # weights pass through, and are copied on the way in and out


class RayStore:
    """A handle on a `MemoryStoreActor`. Ray restarts that, empty, if it dies."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._overdue: Future[Any] | None = None

    def exchange(self, reads: Sequence[str], writes: Mapping[str, bytes | None]) -> list[bytes | None]:
        if self._overdue and not self._overdue.done():  # so that calls do not pile up behind a paused store
            raise StoreUnavailable("the embedded store does not answer")
        reply = self._actor.exchange.remote(reads, writes)
        try:
            found: list[bytes | None] = ray.get(reply, timeout=_STORE_TIMEOUT_SECONDS)
        except RayError as error:
            self._overdue = reply.future()
            raise StoreUnavailable(f"the embedded store does not answer ({type(error).__name__})") from error
        return found

    def close(self) -> None:
        ray.kill(self._actor)


@dataclass
class Connections:
    """Opens a run's store and its shards. It is sent to every Ray worker."""

    run_id: str
    store: Any
    """A Redis URL, or the handle of the embedded store's actor."""
    _shards: dict[int, tuple[int, Any]] = field(default_factory=dict)

    def open_store(self, is_owner: bool = False) -> Store:
        if not isinstance(self.store, str):
            return RayStore(self.store)
        from volery.runtime.redis_store import RedisStore

        return RedisStore(self.store, self.run_id, is_owner)

    def actor_name(self, incarnation: int) -> str:
        return f"volery-{self.run_id}-{incarnation}"

    def remember(self, index: int, incarnation: int, actor: Any) -> None:
        """Caches a shard's handle, as looking it up by name needs a live head."""
        self._shards[index] = incarnation, actor

    def connect(self, index: int, incarnation: int) -> Shard:
        return ShardHandle(partial(self._submit, index, incarnation))

    def _submit(self, index: int, incarnation: int, method: str, *arguments: Any) -> Future[Any]:
        reply: Future[Any] = Future()
        try:
            if self._shards.get(index, (None,))[0] != incarnation:
                self._shards[index] = incarnation, ray.get_actor(self.actor_name(incarnation))
            reply = self._shards[index][1].call.remote(method, *arguments).future()
        except (ValueError, RayError) as error:  # it has died, and its name with it
            reply.set_exception(error)
        return reply
