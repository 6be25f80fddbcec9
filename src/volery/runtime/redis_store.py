"""The store in a Redis server, which any number of runs may share."""

import contextlib
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from volery.common.errors import RunFailed, UserError
from volery.common.store import StoreUnavailable

_TIMEOUT_SECONDS = 5
_EXPIRY_SECONDS = 24 * 3600  # after the last exchange, so that a killed run's values do not stay for ever
_MAX_VALUE_BYTES = 512 << 20
_OPEN = "open"
_DROP_UNLESS_OPEN = f"""
if redis.call('hexists', KEYS[1], '{_OPEN}') == 1 then return 1 end
redis.call('del', KEYS[1])
return 0
"""


class RedisStore:
    """A `Store` in Redis. A run's values are the fields of one hash, so they expire, or are evicted, together.

    Only the owner, which is the supervisor, creates the hash. So a role that outlives `close` leaves no key.
    """

    def __init__(self, url: str, run_id: str, is_owner: bool = True) -> None:
        self._is_owner = is_owner
        self._key = f"volery:{run_id}"
        try:
            self._server = urlsplit(url).netloc.rpartition("@")[2] or urlsplit(url).path  # without the password
            self._client = redis.Redis.from_url(
                url,
                protocol=2,  # Redis 7.0, as Debian 12 has it, predates what the client expects of protocol 3
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),  # a store client must know of every reply that it missed
            )
        except ValueError as error:
            raise UserError("the Redis URL is malformed. Write it like redis://:PASSWORD@HOST:6379.") from error

    def check(self) -> None:
        try:
            self._client.eval("return 1", 0)
        except (redis.RedisError, TypeError) as error:
            raise UserError(
                f"Redis at {self._server} cannot be used: {error}\n"
                "Start it, correct the URL, or leave out --redis to use the embedded store."
            ) from error

    def exchange(self, reads: Sequence[str], writes: Mapping[str, bytes | None]) -> list[bytes | None]:
        transaction = self._client.pipeline()
        for key, value in writes.items():
            if value and len(value) > _MAX_VALUE_BYTES:
                raise RunFailed(f"{key} takes {len(value):,} bytes, and Redis holds at most 512 MB in one value.")
        if reads:
            transaction.hmget(self._key, list(reads))
        for key, value in writes.items():
            if value is None:
                transaction.hdel(self._key, key)
            else:
                transaction.hset(self._key, key, value)
        if self._is_owner:
            transaction.hset(self._key, _OPEN, b"")
        else:
            transaction.eval(_DROP_UNLESS_OPEN, 1, self._key)
        transaction.expire(self._key, _EXPIRY_SECONDS)
        try:
            replies = transaction.execute()
        except redis.RedisError as error:
            raise StoreUnavailable(f"Redis at {self._server}: {str(error)[:200]}") from error
        if not self._is_owner and not replies[-2]:
            raise StoreUnavailable(f"Redis at {self._server} does not hold this run")
        return list(replies[0]) if reads else []

    def close(self) -> None:
        with contextlib.suppress(redis.RedisError):  # it expires by itself
            self._client.delete(self._key)
        self._client.close()
