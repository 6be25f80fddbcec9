"""Telling the world how the run is doing: its status, its metrics, and who is waiting when nothing moves."""

import contextlib
import logging
import os
import socket
import time
from statistics import fmean

from volery.common.errors import RunFailed
from volery.common.files import write_atomically
from volery.runs.status import RoleStatus, State, Status
from volery.supervisor import bottleneck
from volery.supervisor.bottleneck import Verdict
from volery.supervisor.crew import Member
from volery.supervisor.readings import Readings
from volery.supervisor.supervisor import Supervisor
from volery.telemetry.history import History
from volery.telemetry.prometheus import Exporter
from volery.telemetry.terminal import Display, facts

_SHOW_EVERY_SECONDS = 0.25
_RECORD_EVERY_SECONDS = 5.0
_STEPS_TO_JUDGE_SIZE = 2_000
_EPISODES_TO_JUDGE_INFO = 5

logger = logging.getLogger(__name__)


class Monitor:
    def __init__(self, supervisor: Supervisor, status: Status, exporter: Exporter, epoch: int) -> None:
        self.status = status
        self._supervisor = supervisor
        self._exporter = exporter
        self._history = History(supervisor.manifest.folder.metrics, supervisor.manifest.folder.tensorboard, epoch)
        self._display = Display()
        self._readings = Readings(supervisor)
        self._shown_at = self._recorded_at = 0.0
        self._evaluation = supervisor.tally.evaluation
        self._watches_size = self._watches_info = True
        self._progress, self._stalled_since = (-1, 0.0), time.monotonic()

    def update(self) -> None:
        now, tally = time.monotonic(), self._supervisor.tally
        evaluated = tally.evaluation != self._evaluation
        if now - self._shown_at < _SHOW_EVERY_SECONDS and not evaluated:
            return
        self._shown_at = now
        crew = self._supervisor.crew
        has_actor = any(member.location for member in crew.of("actor"))  # the others may be waiting for a node
        is_up = self.status.state == "running" or all(
            m.location or (m.role == "actor" and has_actor) for m in crew.members
        )
        self._refresh("running" if is_up and self._supervisor.counted else "starting")
        self._display.show(self.status)
        if self._supervisor.counted and (evaluated or now - self._recorded_at >= _RECORD_EVERY_SECONDS):
            self._record()
        self._watch_for_stall(now)
        self._watch_replay_size()
        self._watch_info_keys()

    def finish(self, state: State, error: str | None = None) -> Status:
        self._display.close()
        self._watch_info_keys()
        with contextlib.suppress(RunFailed) if error else contextlib.nullcontext():  # the disk may be the error
            self._refresh(state, error)
            self._record()
        return self.status

    def close(self) -> None:
        self._display.close()
        self._history.close()

    def _refresh(self, state: State, error: str | None = None) -> None:
        supervisor, tally = self._supervisor, self._supervisor.tally
        live = state in ("starting", "running")
        rates = tally.rates(supervisor.ledger.env_steps) if supervisor.counted else (0.0, 0.0, bottleneck.ACTORS)
        verdict = self._verdict(rates[2]) if live else rates[2]
        itself = RoleStatus(
            role="supervisor",
            host=socket.gethostname(),
            pid=os.getpid(),
            waiting_on="the store" if live and supervisor.store_away_seconds else None,
        )
        members = [
            m for m in supervisor.crew.members if m.role != "actor" or m.index < supervisor.actor_count or m.process
        ]
        changes = {
            "state": state,
            "error": error,
            "env_steps": supervisor.ledger.env_steps,
            "warmup_steps": supervisor.pacing.warmup_steps,
            "updates": tally.updates,
            "replay_steps": supervisor.shards.held,
            "steps_per_second": rates[0],
            "updates_per_second": rates[1],
            "bottleneck": verdict.part,
            "advice": verdict.advice,
            "bad_steps": tally.bad_steps,
            "roles": (
                itself,
                *(_role_status(member, live) for member in sorted(members, key=lambda m: (m.role, m.index))),
            ),
        }
        if tally.recent_episodes:
            changes["episode_return"] = fmean(episode.total_reward for episode in tally.recent_episodes)
            changes["success_rate"] = tally.success_rate
        if tally.evaluation:
            changes["eval_return"] = tally.evaluation.mean_return
            changes["eval_success_rate"] = tally.evaluation.success_rate
        if not supervisor.counted:  # a resumed run's last figures are nearer the truth than its checkpoint's
            del changes["env_steps"], changes["replay_steps"]
        self.status = self.status.model_copy(update=changes | ({} if live else {"metrics_url": None}))
        self._publish()
        self.status.write()

    def _publish(self) -> None:
        self._exporter.publish(self.status.run_dir.name, self._readings.take(self.status, never_falling=True))
        # Written each time, so that after a kill the next supervisor's counters start no lower than any scrape saw.
        write_atomically(self._supervisor.manifest.folder.latest_metrics, self._exporter.text(), durable=False)

    def _verdict(self, measured: Verdict) -> Verdict:
        is_placed = all(member.location for member in self._supervisor.crew.of("learner"))
        if not is_placed or (measured == bottleneck.LEARNER and not self._supervisor.learner):
            return bottleneck.NO_LEARNER
        if None in self._supervisor.shards.directory:
            return bottleneck.NO_SHARD
        if self._supervisor.pacing.in_rounds:
            measured = bottleneck.IN_ROUNDS.get(measured, measured)
        unplaced = any(member.process and not member.location for member in self._supervisor.crew.of("actor"))
        on_cluster = self._supervisor.experiment.config.cluster
        return bottleneck.NO_ROOM if measured == bottleneck.ACTORS and unplaced and on_cluster else measured

    def _record(self) -> None:
        """An evaluation goes into the history once, and not again with every later row."""
        evaluation = self._supervisor.tally.evaluation
        is_new, self._evaluation, self._recorded_at = evaluation != self._evaluation, evaluation, time.monotonic()
        readings = self._readings.take(self.status, never_falling=False)
        self._history.write(
            self.status.position, [r for r in readings if is_new or not r.metric.name.startswith("eval_")]
        )

    def _watch_replay_size(self) -> None:
        """The size was only projected, and the memory checked for that."""
        shards, experiment = self._supervisor.shards, self._supervisor.experiment
        if self._watches_size and shards.held > _STEPS_TO_JUDGE_SIZE:
            self._watches_size = False
            full = sum(stats.bytes for stats in shards.stats if stats) / shards.held * experiment.config.replay.capacity
            if full > 1.1 * experiment.replay_bytes + 1e6:
                logger.warning("replay will take about %s MB when full, more than was projected", f"{full / 1e6:,.0f}")

    def _watch_info_keys(self) -> None:
        tally = self._supervisor.tally
        if self._watches_info and len(tally.recent_episodes) >= _EPISODES_TO_JUDGE_INFO:
            self._watches_info = False
            for key in self._supervisor.experiment.source.info_keys:
                if not tally.info(key):
                    logger.warning("the settings name %s, but no step's info has had a single number under it yet", key)

    def _watch_for_stall(self, now: float) -> None:
        status, learner = self.status, self._supervisor.learner
        progress = status.env_steps + status.updates, self._supervisor.tally.seconds.get(("evaluator", "working"), 0.0)
        if progress != self._progress:
            self._progress, self._stalled_since = progress, now
        elif now - self._stalled_since > self._supervisor.experiment.config.recovery.hang_seconds:
            self._stalled_since = now
            if learner and learner.starved_at == status.steps and not status.replay_steps:
                raise RunFailed("updates are due, but replay was lost and no steps are left. Resume with more --steps.")
            logger.warning("no progress at step %s. Waiting: %s", f"{status.env_steps:,}", facts(status)["waiting"])


def _role_status(member: Member, live: bool) -> RoleStatus:
    if not live or member.dismissed_at is not None:
        waiting_on = None
    elif member.process and member.heartbeat:
        waiting_on = member.heartbeat.waiting_on
    else:
        waiting_on = "a place on Ray" if member.process and not member.location else "start-up"
    location = member.location if member.process or member.dismissed_at is not None or not live else None
    return RoleStatus(
        role=member.role,
        index=member.index,
        host=location.host if location else None,
        pid=location.pid if location else None,
        restarts=member.restarts,
        waiting_on=waiting_on,
        last_fault=member.last_fault,
    )
