"""Telling the world how the run is doing: its status and its metrics."""

import contextlib
import os
import socket
import time
from statistics import fmean

from volery.common.errors import RunFailed
from volery.common.secrets import hidden
from volery.runs.status import CLOSING, RoleStatus, State, Status
from volery.supervisor import bottleneck
from volery.supervisor.bottleneck import Verdict
from volery.supervisor.crew import Member
from volery.supervisor.readings import Readings
from volery.supervisor.supervisor import Supervisor
from volery.supervisor.tally import Rates
from volery.supervisor.watch import Watch
from volery.telemetry.history import History
from volery.telemetry.prometheus import Exporter
from volery.telemetry.terminal import Display

_SHOW_EVERY_SECONDS = 0.25
_RECORD_EVERY_SECONDS = 5.0


class Monitor:
    def __init__(self, supervisor: Supervisor, status: Status, exporter: Exporter, epoch: int) -> None:
        self.status = status
        self._supervisor = supervisor
        self._exporter = exporter
        self._history = History(supervisor.manifest.folder.metrics, supervisor.manifest.folder.tensorboard, epoch)
        self._display = Display()
        self._readings = Readings(supervisor)
        self._watch = Watch(supervisor)
        self._shown_at = self._recorded_at = 0.0
        self._evaluation = supervisor.tally.evaluation
        self._earlier_bad_steps = status.bad_steps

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
        self._refresh("running" if is_up and self._supervisor.steps.is_known else "starting")
        self._display.show(self.status)
        if self._supervisor.steps.is_known and (evaluated or now - self._recorded_at >= _RECORD_EVERY_SECONDS):
            self._record()
        self._watch.look(self.status)

    def finish(self, state: State, error: str | None = None) -> Status:
        self._display.close()
        self._watch.check_info_keys()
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
        rates = tally.rates(supervisor.ledger.env_steps) if supervisor.steps.is_known else Rates()
        verdict = self._verdict(rates.verdict) if live else rates.verdict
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
            "steps_per_second": rates.steps_per_second,
            "updates_per_second": rates.updates_per_second,
            "bottleneck": verdict.part,
            "advice": verdict.advice,
            "bad_steps": self._earlier_bad_steps + tally.bad_steps,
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
            changes |= {"eval_bad_episodes": tally.evaluation.faults, "eval_cut_episodes": tally.evaluation.cut_off}
        if not supervisor.steps.is_known:  # a resumed run's last figures are nearer the truth than its checkpoint's
            del changes["env_steps"], changes["replay_steps"]
        self.status = self.status.model_copy(update=changes | ({} if live else {"metrics_url": None}))
        self._publish()
        self.status.write(self._supervisor.manifest.folder)

    def _publish(self) -> None:
        self._exporter.publish(self.status.run_dir.name, self._readings.take(self.status, never_falling=True))
        # Written each time, so that after a kill the next supervisor's counters start no lower than any scrape saw.
        self._supervisor.manifest.folder.latest_metrics.write(self._exporter.text(), durable=False)

    def _verdict(self, measured: Verdict) -> Verdict:
        is_placed = all(member.location for member in self._supervisor.crew.of("learner"))
        if not is_placed or not (learner := self._supervisor.learner):
            return bottleneck.NO_LEARNER
        if None in self._supervisor.shards.directory:
            return bottleneck.NO_SHARD
        is_due = self._supervisor.pacing.updates_due(self._supervisor.ledger.env_steps) > learner.updates
        if is_due and learner.starved_at is None and not learner.has_updated:
            return bottleneck.FIRST_UPDATE
        measured = bottleneck.for_pacing(measured, self._supervisor.pacing)
        if measured.part == "actors" and self._supervisor.experiment.config.runtime == "inline":
            return bottleneck.INLINE
        unplaced = any(member.process and not member.location for member in self._supervisor.crew.of("actor"))
        on_cluster = self._supervisor.experiment.config.cluster
        return bottleneck.NO_ROOM if measured == bottleneck.ACTORS and unplaced and on_cluster else measured

    def _record(self) -> None:
        """An evaluation goes into the history once, and not again with every later row."""
        evaluation = self._supervisor.tally.evaluation
        is_new, self._evaluation, self._recorded_at = evaluation != self._evaluation, evaluation, time.monotonic()
        readings = self._readings.take(self.status, never_falling=False)
        readings = [each for each in readings if is_new or not each.metric.name.startswith("eval_")]
        self._history.write(self.status.position, readings, durable=is_new or not self.status.is_live)


def _role_status(member: Member, live: bool) -> RoleStatus:
    if live and member.is_closing:
        waiting_on: str | None = CLOSING
    elif not live or member.dismissed_at is not None:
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
        last_fault=member.last_fault and hidden(member.last_fault),
    )
