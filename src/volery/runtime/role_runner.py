"""Stepping one role, and sending its heartbeats."""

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
from volery.runtime.base import HEARTBEAT_SECONDS, MAX_POLL_SECONDS, Backoff, RoleJob
from volery.runtime.wiring import build_role

_EVALUATOR_PAUSE_SECONDS = 0.5

logger = logging.getLogger(__name__)


class RoleRunner:
    """Builds and steps an actor, the learner or the evaluator, and syncs it with the store between steps."""

    def __init__(
        self,
        job: RoleJob,
        store: Store,
        connect: ConnectToShard,
        clock: Clock,
        log_messages: Sequence[tuple[int, str]] = (),
        own_process: bool = False,
    ) -> None:
        """The caller may append to `log_messages`. Each heartbeat carries them to the supervisor."""
        self._log_messages = log_messages
        self._own_process = own_process
        self.store = StoreClient(store, str(job.incarnation))
        self.role = build_role(job, self.store, connect, clock)
        self._key = heartbeat_key(job.incarnation)
        self._backoff = (
            Backoff(_EVALUATOR_PAUSE_SECONDS)
            if job.role == "evaluator"
            else Backoff(MAX_POLL_SECONDS, job.experiment.regime.takes_turns)
        )
        self._beat = 0
        self._is_closing = False
        self._waiting: Waiting | None = None
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._stepped_at = time.monotonic()

    def run(self, on_sync: Callable[[], None] = lambda: None) -> Iterator[float | Future[Any]]:
        """The loop of a role in its own process. Yields the seconds to sleep, or a reply to wait briefly for."""
        synced_at, was_working = 0.0, True
        while True:
            waiting = self.step()
            should_sync = self.store.needs_sync
            if waiting is None:
                self._backoff.reset()
                yield 0.0
            elif not should_sync and waiting.until:
                yield waiting.until
            elif not should_sync:
                if not was_working:  # the first poll after working comes at once, as its view is stale
                    yield self._backoff.next_delay()
                should_sync = True
            was_working = waiting is None
            if should_sync or time.monotonic() - synced_at >= HEARTBEAT_SECONDS:
                yield 0.0 if self.sync() else MAX_POLL_SECONDS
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
        """Tells the supervisor first, as parking a robot may take long enough to look like a hang.

        Errors are only logged, so that they do not hide why the role ended.
        """
        self._is_closing = True
        with contextlib.suppress(Exception):
            self.sync()
        try:
            self.role.close()
        except Exception as error:  # noqa: BLE001 (it is the user's)
            logger.warning("an environment's close() raised %s", summarize_error(error))

    def sync(self) -> bool:
        """Sends a heartbeat, and syncs with the store. Returns False if the store is unavailable."""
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
