"""Stepping one role, and keeping its heartbeat."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from volery.common.board import Board, Store, StoreUnavailable
from volery.common.errors import summary
from volery.common.messages import Heartbeat, Report, Usage, heartbeat_key
from volery.common.replay import Connect
from volery.common.roles import Clock, Waiting
from volery.runtime.base import RoleJob
from volery.runtime.patience import HEARTBEAT_SECONDS, LONGEST_PAUSE_SECONDS, Patience
from volery.runtime.wiring import build_role

_EVALUATOR_PAUSE_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Host:
    def __init__(
        self,
        job: RoleJob,
        store: Store,
        connect: Connect,
        clock: Clock,
        notes: Sequence[tuple[int, str]] = (),
        own_process: bool = False,
    ) -> None:
        """`notes` may grow; each heartbeat carries it."""
        self._notes = notes
        self._own_process = own_process
        self.board = Board(store, str(job.incarnation))
        self.role = build_role(job, self.board, connect, clock)
        self._key = heartbeat_key(job.incarnation)
        self._patience = (
            Patience(_EVALUATOR_PAUSE_SECONDS)
            if job.role == "evaluator"
            else Patience(LONGEST_PAUSE_SECONDS, job.experiment.pacing.in_rounds)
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
            look = self.board.urgent
            if waiting is None:
                self._patience.rewarded()
                yield 0.0
            elif not look and waiting.until:
                yield waiting.until
            elif not look:
                if not was_working:  # what it last saw of the store may be old, so the first look comes at once
                    yield self._patience.pause()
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
            logger.warning("an environment's close() raised %s", summary(error))

    def sync(self) -> bool:
        """False if the store is away."""
        self._beat += 1
        waiting_on = self._waiting.on if self._waiting else None
        report = self.role.report()
        heartbeat = Heartbeat[Report](
            beat=self._beat,
            waiting_on=waiting_on,
            seconds=self._seconds,
            report=report,
            closing=self._is_closing,
            usage=Usage.now() if self._own_process else None,
            notes=tuple(self._notes),
        )
        self.board.post(self._key, heartbeat)
        try:
            self.board.sync()
        except StoreUnavailable:
            return False
        return True
