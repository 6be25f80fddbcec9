"""The roles' processes: starting them, noticing their failures, and restarting them."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from volery.common.errors import RunFailed
from volery.common.messages import Heartbeat
from volery.common.roles import INCARNATIONS_PER_EPOCH, RoleName
from volery.common.storage import Storage
from volery.config.experiment import Experiment
from volery.config.schema import RecoveryConfig
from volery.runs.manifest import ManifestFile, priorities_file
from volery.runtime.base import ExitStatus, Process, ProcessLocation, RoleJob, ShardJob

ROLES_WITH_ENVS: tuple[RoleName, ...] = ("actor", "evaluator", "gateway")
"""The gateway's are its clients."""
_FIRST_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30.0
_DELIVERING_SECONDS = 5.0

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Worker:
    """The supervisor's record of one role, such as actor 3. It outlasts the role's processes."""

    role: RoleName
    index: int
    colocated: tuple[RoleName, ...] = ()
    """The other roles that its process runs."""
    incarnation: int = 0
    process: Process | None = None
    location: ProcessLocation | None = None
    heartbeat: Heartbeat[Any] | None = None
    silent_seconds: float = 0.0
    has_worked: bool = False
    progress: int = 0
    restarts: int = 0
    consecutive_failures: int = 0
    """Failures since it last made progress. They set the delay before a restart."""
    excused_failures: int = 0
    """How many of those do not count towards ending the run."""
    last_fault: str | None = None
    start_at: float = 0.0
    stop_requested_at: float | None = None

    def __str__(self) -> str:
        return f"{self.role} {self.index}" if self.role in ("actor", "shard") else f"the {self.role}"

    def runs(self, *roles: RoleName) -> bool:
        return any(role in roles for role in (self.role, *self.colocated))

    @property
    def has_envs(self) -> bool:
        """Such a process is asked to stop, and not killed, so that it can close them."""
        return self.runs(*ROLES_WITH_ENVS)

    @property
    def is_overdue(self) -> bool:
        """Whether it was asked to stop, and its time to deliver its steps is up."""
        return self.stop_requested_at is not None and time.monotonic() - self.stop_requested_at > _DELIVERING_SECONDS

    @property
    def is_closing(self) -> bool:
        return bool(self.process and self.heartbeat and self.heartbeat.closing)

    def receive_heartbeat(self, heartbeat: Heartbeat[Any] | None) -> bool:
        """Returns False if the heartbeat is not a new one."""
        if heartbeat is None or (self.heartbeat and self.heartbeat.beat == heartbeat.beat):
            return False
        self.heartbeat, self.silent_seconds = heartbeat, 0.0
        self.has_worked |= "working" in heartbeat.seconds
        if heartbeat.report.progress > self.progress:
            self.progress, self.consecutive_failures, self.excused_failures = heartbeat.report.progress, 0, 0
        return True


class WorkerPool:
    """Starts every role, and restarts those that die or hang, with exponential back-off."""

    def __init__(self, config: RecoveryConfig, epoch: int, launch: Callable[[Worker], Process]) -> None:
        self.workers: list[Worker] = []
        self.restarts: Counter[tuple[str, str]] = Counter()  # by role and cause
        self._config = config
        self._launch = launch
        self._incarnations = itertools.count(epoch * INCARNATIONS_PER_EPOCH + 1)

    def with_role(self, role: RoleName) -> list[Worker]:
        """The workers of this role, except those that have stopped on request."""
        return [w for w in self.workers if w.runs(role) and (w.process or w.stop_requested_at is None)]

    def add(self, role: RoleName, index: int = 0) -> Worker:
        """A worker that was stopped earlier is reused, and keeps its count of restarts."""
        worker = next((w for w in self.workers if (w.role, w.index) == (role, index)), None)
        if worker is None:
            self.workers.append(worker := Worker(role, index))
        worker.stop_requested_at = None
        return worker

    def request_stop(self, worker: Worker, at_once: bool = False) -> None:
        """It gets a few seconds to deliver its steps, unless `at_once`, and then closes its environments."""
        if worker.stop_requested_at is None:
            worker.stop_requested_at = time.monotonic() - _DELIVERING_SECONDS * at_once

    def start_due(self) -> Iterator[Worker]:
        """Starts and yields each worker that has no process, once its restart delay is over."""
        for worker in self.workers:
            if not worker.process and worker.stop_requested_at is None and time.monotonic() >= worker.start_at:
                worker.incarnation = next(self._incarnations)
                worker.location, worker.heartbeat, worker.silent_seconds, worker.has_worked = None, None, 0.0, False
                if worker.role != "learner":  # a learner goes back to a checkpoint, and must get further than before
                    worker.progress = 0
                worker.process = self._launch(worker)
                yield worker

    def reap(self, elapsed_seconds: float) -> Iterator[Worker]:
        """Yields the workers that have died or hung, and schedules restarts. `elapsed_seconds` counts as silence."""
        for worker in self.workers:
            if worker.process and (exit_status := self._exit_status(worker, worker.process, elapsed_seconds)):
                worker.process.kill()
                worker.process = None
                if exit_status.kind == "fatal":
                    raise RunFailed(exit_status.summary)
                if worker.stop_requested_at is None:
                    self._schedule_restart(worker, exit_status)
                yield worker

    def kill_all(self, with_envs: bool = True) -> None:
        for worker in self.workers:
            if worker.process and (with_envs or not worker.has_envs):
                worker.process.kill()
                worker.process = None

    def _exit_status(self, worker: Worker, process: Process, elapsed_seconds: float) -> ExitStatus | None:
        exit_status = process.poll()
        worker.location = process.location
        if exit_status:
            return exit_status
        if worker.stop_requested_at is not None and worker.heartbeat is None:
            return ExitStatus("finished")
        if worker.location:  # waiting for a node is not a hang
            worker.silent_seconds += elapsed_seconds
        if worker.is_closing:
            if worker.silent_seconds <= self._config.start_seconds:
                return None
            cause = f"{worker} had not closed its environments after {self._config.start_seconds:g} s, and was killed."
            return ExitStatus("fatal", f"{cause}\nIf close() needs longer, raise recovery.start_seconds.")
        setting = "hang_seconds" if worker.has_worked or worker.stop_requested_at is not None else "start_seconds"
        if worker.silent_seconds > (limit := getattr(self._config, setting)):
            return ExitStatus("hung", f"it was silent for {limit:g} s (recovery.{setting})", process.last_output())
        return None

    def _schedule_restart(self, worker: Worker, exit_status: ExitStatus) -> None:
        worker.last_fault = f"{exit_status.kind}: {exit_status.summary}"
        worker.consecutive_failures += exit_status.kind not in ("node_lost", "displaced")
        if worker.consecutive_failures - worker.excused_failures >= self._config.max_repeats:
            times = (
                f"{worker.consecutive_failures} times with no progress in between"
                if worker.consecutive_failures > 1
                else "once"
            )
            raise RunFailed(f"{worker} failed {times}: {exit_status.summary}\n\n{exit_status.detail}".strip())
        worker.restarts += 1
        self.restarts[worker.role, exit_status.kind] += 1
        delay = min(_FIRST_BACKOFF_SECONDS * (2 ** min(worker.consecutive_failures - 1, 10) - 1), _MAX_BACKOFF_SECONDS)
        worker.start_at = time.monotonic() + delay
        more = "; more in logs/supervisor.log" if exit_status.detail else ""
        logger.warning("%s is being restarted: %s%s", worker, exit_status.summary, more)
        if exit_status.detail:
            logger.debug("%s", exit_status.detail)


def job_for(worker: Worker, experiment: Experiment, manifest: ManifestFile, epoch: int) -> RoleJob | ShardJob:
    if worker.role == "shard":
        return shard_job(worker.index, worker.incarnation, experiment, manifest, epoch)
    checkpoint = manifest.newest_intact() if worker.role == "learner" else None
    path = manifest.folder.checkpoints / checkpoint.name if checkpoint else None
    steps, values = checkpoint.env_steps if checkpoint else 0, manifest.current.env_values
    return RoleJob(worker.role, worker.index, worker.incarnation, manifest.folder, experiment, path, steps, values)


def shard_job(index: int, incarnation: int, experiment: Experiment, manifest: ManifestFile, epoch: int) -> ShardJob:
    config, current = experiment.config, manifest.current
    log = manifest.folder.shard_log(current.replay_generation, index) if config.replay.log else None
    return ShardJob(
        "shard",
        index,
        incarnation,
        manifest.folder,
        experiment.layouts(current.shards)[index],
        config.seed,
        log,
        _priorities(index, log, manifest) if log and config.algo.prioritized else None,
        min_incarnation=epoch * INCARNATIONS_PER_EPOCH,
    )


def _priorities(index: int, log: Storage, manifest: ManifestFile) -> Storage | None:
    """The file of the newest priorities for this log: in a checkpoint, or else beside the log after resharding."""
    checkpoint = manifest.newest_intact()
    saved = checkpoint and checkpoint.replay_generation == manifest.current.replay_generation
    path = (manifest.folder.checkpoints / checkpoint.name if checkpoint and saved else log) / priorities_file(index)
    return path if path.exists() else None
