"""Serving a shard: calls are answered once their steps are durable. Also the handle by which others reach it."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from volery.common.messages import Heartbeat, ResourceUsage, RoleReport
from volery.common.replay import RowsReply, RowsRequest, SampleReply, SampleRequest, ShardStats
from volery.common.roles import seeded_rng
from volery.common.spec import Array, Columns
from volery.common.storage import Storage
from volery.replay_server.log import WriteAheadLog
from volery.runtime.base import ExitStatus, ShardJob


class GroupCommit:
    """Syncs a log in a thread of its own. Whatever arrives during one sync shares the next."""

    def __init__(self, log: WriteAheadLog) -> None:
        self._log = log
        self._waiting: deque[tuple[int, Future[Any], Any]] = deque()  # the changes it needs, the reply, its value
        self._changed = threading.Condition()
        self._error: Exception | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def when_durable(self, value: Any) -> Future[Any]:
        reply: Future[Any] = Future()
        with self._changed:
            self._waiting.append((self._log.queued, reply, value))
            self._answer()
            self._changed.notify()
        return reply

    def _run(self) -> None:
        while self._error is None:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
            try:
                self._log.sync()
            except Exception as error:  # noqa: BLE001 (every reply fails with it)
                self._error = error
            with self._changed:
                self._answer()

    def _answer(self) -> None:
        while self._waiting and (self._error or self._waiting[0][0] <= self._log.synced):
            _, reply, value = self._waiting.popleft()
            if self._error:
                reply.set_exception(self._error)
            else:
                reply.set_result(value)


_NEED_NO_SYNC = "sample", "list_steps", "read_rows", "update_priorities", "health"


class ShardServer:
    """Serves calls to one shard. After a failed call its memory and log may disagree, so all later calls fail too."""

    def __init__(self, job: ShardJob, own_process: bool = False) -> None:
        from volery.replay_server.shard import ReplayShard  # here, so that only shards import numba

        self.exit_status: ExitStatus | None = None
        ReplayShard.compile_kernels(job.layout)
        rng = seeded_rng(job.seed, "shard", job.incarnation)
        log = WriteAheadLog(job.log, job.incarnation) if job.log else None
        self.shard = ReplayShard(job.layout, rng, log, job.min_incarnation)
        if job.priorities:
            self.shard.load_priorities(job.priorities)
        self._own_process = own_process
        self._commit = GroupCommit(log) if log and own_process else None
        self._log, self._beat, self._synced_at_beat = log, 0, -1
        self._started_at, self._working_seconds = time.monotonic(), 0.0

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """An answer that counts steps waits until they are durable. Inline, where no result may depend on the time,
        the call itself waits."""
        reply: Future[Any] = Future()
        if self.exit_status:
            reply.set_exception(ConnectionError(f"the shard has failed: {self.exit_status.summary}"))
            return reply
        called_at = time.monotonic()
        try:
            value = self._health() if method == "health" else getattr(self.shard, method)(*arguments)
            if self._commit and method not in _NEED_NO_SYNC:
                reply = self._commit.when_durable(value)
            else:
                if not self._commit:
                    self.shard.sync()
                reply.set_result(value)
        except Exception as error:  # noqa: BLE001 (the caller finds it in the future)
            reply.set_exception(error)
        self._working_seconds += time.monotonic() - called_at
        reply.add_done_callback(self._note_failure)
        return reply

    def _note_failure(self, reply: Future[Any]) -> None:
        if isinstance(error := reply.exception(), Exception) and not self.exit_status:
            self.exit_status = ExitStatus.from_error(error)

    def _health(self) -> tuple[ShardStats, Heartbeat[RoleReport]]:
        """Answers at once, with the counts that are durable. While the log is stuck, the heartbeat stands still."""
        stats = self.shard.durable_stats()
        synced, queued = (self._log.synced, self._log.queued) if self._log else (0, 0)
        if synced == queued or synced > self._synced_at_beat:
            self._beat, self._synced_at_beat = self._beat + 1, synced
        idle_seconds = time.monotonic() - self._started_at - self._working_seconds
        return stats, Heartbeat[RoleReport](
            beat=self._beat,
            waiting_on=None,
            seconds={"working": self._working_seconds, "idle": idle_seconds},
            report=RoleReport(progress=stats.served),
            usage=ResourceUsage.now() if self._own_process else None,
        )


class ShardHandle:
    """A `volery.common.replay.Shard` over a function that sends a method's name and arguments to its server."""

    def __init__(self, submit: Callable[..., Future[Any]]) -> None:
        self._submit = submit

    def insert(self, chunk: bytes, after: int | None = None) -> Future[str | None]:
        return self._submit("insert", chunk, after)

    def read_rows(self, request: RowsRequest) -> Future[RowsReply]:
        return self._submit("read_rows", request)

    def sample(self, request: SampleRequest) -> Future[SampleReply]:
        return self._submit("sample", request)

    def list_steps(self, first_key: int) -> Future[Columns]:
        return self._submit("list_steps", first_key)

    def update_priorities(self, keys: Array, errors: Array) -> None:
        self._submit("update_priorities", keys, errors)

    def retire(self, slot: int, incarnation: int) -> Future[int]:
        return self._submit("retire", slot, incarnation)

    def save(self, file: Storage | None) -> Future[None]:
        return self._submit("save", file)

    def health(self) -> Future[tuple[ShardStats, Heartbeat[RoleReport]]]:
        return self._submit("health")
