"""Stepping one role, sending its heartbeats, and backing off while it waits."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from volery.common.errors import summarize_error
from volery.common.messages import Heartbeat, ResourceUsage, RoleReport, heartbeat_key
from volery.common.replay import ConnectToShard
from volery.common.roles import Clock, Waiting
from volery.common.store import Store, StoreClient, StoreUnavailable
from volery.runtime.base import RoleJob
from volery.runtime.wiring import build_role

HEARTBEAT_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 0.15
_SHORTEST_SECONDS = 0.001


class Backoff:
    """A share of the usual wait. A look costs a millisecond of CPU, so slow runs look seldom, fast ones often."""

    def __init__(self, longest_seconds: float, takes_turns: bool = False) -> None:
        """If the roles take turns, the whole run stands still while one of them is late, so they poll more often."""
        self._longest = longest_seconds
        self._looks = 16 if takes_turns else 4
        self._usual = 0.0
        self._since: float | None = None

    def reset(self) -> None:
        if self._since is not None:
            self._usual = (self._usual + min(time.monotonic() - self._since, self._looks * self._longest)) / 2
            self._since = None

    def next_delay(self) -> float:
        if self._since is None:
            self._since = time.monotonic()
        waited = time.monotonic() - self._since
        return min(self._longest, max(_SHORTEST_SECONDS, max(self._usual, waited) / self._looks))


_EVALUATOR_PAUSE_SECONDS = 0.5

logger = logging.getLogger(__name__)


class RoleRunner:
    def __init__(
        self,
        job: RoleJob,
        store: Store,
        connect: ConnectToShard,
        clock: Clock,
        log_messages: Sequence[tuple[int, str]] = (),
        own_process: bool = False,
    ) -> None:
        """`log_messages` may grow; each heartbeat carries it."""
        self._log_messages = log_messages
        self._own_process = own_process
        self.store = StoreClient(store, str(job.incarnation))
        self.role = build_role(job, self.store, connect, clock)
        self._key = heartbeat_key(job.incarnation)
        self._backoff = (
            Backoff(_EVALUATOR_PAUSE_SECONDS)
            if job.role == "evaluator"
            else Backoff(LONGEST_PAUSE_SECONDS, job.experiment.regime.takes_turns)
        )
        self._beat = 0
        self._is_closing = False
        self._waiting: Waiting | None = None
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._stepped_at = time.monotonic()

    def pauses(self, on_sync: Callable[[], None] = lambda: None) -> Iterator[float | Future[Any]]:
        """Works for ever, in a process of its own. Yields the seconds to sleep, or a reply to wait a little for."""
        synced_at, was_working = 0.0, True
        while True:
            waiting = self.step()
            look = self.store.needs_sync
            if waiting is None:
                self._backoff.reset()
                yield 0.0
            elif not look and waiting.until:
                yield waiting.until
            elif not look:
                if not was_working:  # what it last saw of the store may be old, so the first look comes at once
                    yield self._backoff.next_delay()
                look = True
            was_working = waiting is None
            if look or time.monotonic() - synced_at >= HEARTBEAT_SECONDS:
                yield 0.0 if self.sync() else LONGEST_PAUSE_SECONDS
                synced_at = time.monotonic()
                on_sync()

    def step(self) -> Waiting | None:
        started = time.monotonic()
        self._seconds[self._waiting.on if self._waiting else "overhead"] += started - self._stepped_at
        self._waiting = self.role.step()
        self._stepped_at = time.monotonic()
        self._seconds[self._waiting.on if self._waiting else "working"] += self._stepped_at - started
        return self._waiting

    def close(self) -> None:
        """Says so first, as parking a robot may take longer than a hang. No error here hides why the role ended."""
        self._is_closing = True
        with contextlib.suppress(Exception):
            self.sync()
        try:
            self.role.close()
        except Exception as error:  # noqa: BLE001 (it is the user's)
            logger.warning("an environment's close() raised %s", summarize_error(error))

    def sync(self) -> bool:
        """False if the store is away."""
        self._beat += 1
        waiting_on = self._waiting.on if self._waiting else None
        report = self.role.report()
        heartbeat = Heartbeat[RoleReport](
            beat=self._beat,
            waiting_on=waiting_on,
            seconds=self._seconds,
            report=report,
            closing=self._is_closing,
            usage=ResourceUsage.now() if self._own_process else None,
            log_messages=tuple(self._log_messages),
        )
        self.store.post(self._key, heartbeat)
        try:
            self.store.sync()
        except StoreUnavailable:
            return False
        return True
