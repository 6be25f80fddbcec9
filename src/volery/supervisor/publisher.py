"""Publishing a run's status and metrics."""

import contextlib
import os
import socket
import time
from collections.abc import Sequence
from statistics import fmean

from volery.common.errors import RunFailed
from volery.common.metrics import Bottleneck
from volery.common.secrets import redact_text, redacted
from volery.config.regimes.base import SlowPart
from volery.runs.history import Row
from volery.runs.status import CLOSING, LiveFiles, RoleStatus, RunState, Status
from volery.supervisor.counters import Throughput
from volery.supervisor.diagnosis import Diagnostician
from volery.supervisor.metrics import MetricCalculator
from volery.supervisor.supervisor import Supervisor
from volery.supervisor.watchdog import Watchdog
from volery.supervisor.workers import Worker
from volery.telemetry.files import MetricsWriter, as_row
from volery.telemetry.prometheus import PrometheusExporter
from volery.telemetry.terminal import StatusDisplay

_SHOW_EVERY_SECONDS = 0.25
_RECORD_EVERY_SECONDS = 5.0


class StatusPublisher:
    """Updates the terminal, status.json, Prometheus, metrics.jsonl and TensorBoard from the supervisor."""

    def __init__(
        self,
        supervisor: Supervisor,
        status: Status,
        exporter: PrometheusExporter,
        epoch: int,
        earlier_rows: Sequence[Row] = (),
    ) -> None:
        self.status = status
        self._supervisor = supervisor
        self._exporter = exporter
        self._metrics_writer = MetricsWriter(
            supervisor.manifest.folder.metrics, supervisor.manifest.folder.tensorboard, epoch
        )
        self._live_files = LiveFiles(supervisor.manifest.folder)
        self._display = StatusDisplay()
        self._metrics = MetricCalculator(supervisor)
        self._watchdog = Watchdog(supervisor)
        self._shown_at = self._recorded_at = 0.0
        self._evaluation = supervisor.counters.evaluation
        self._earlier_bad_steps, self._started_at = status.bad_steps, time.monotonic() - status.seconds
        self._diagnostician = Diagnostician(supervisor.experiment, earlier_rows)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started_at

    def snapshot(self, state: RunState | None = None) -> tuple[Status, Row]:
        """The status and the metrics as they are now. Nothing is written."""
        status = self._current_status(state or self._live_state())
        return status, as_row(self._metrics.compute(status, monotonic=False))

    def update(self) -> None:
        now, counters = time.monotonic(), self._supervisor.counters
        evaluated = counters.evaluation != self._evaluation
        self._diagnostician.observe(counters.learner_metrics)
        if now - self._shown_at < _SHOW_EVERY_SECONDS and not evaluated:
            return
        self._shown_at = now
        self._refresh(self._live_state())
        self._display.show(self.status)
        if evaluated or (self._supervisor.steps.is_known and now - self._recorded_at >= _RECORD_EVERY_SECONDS):
            self._record()
        self._watchdog.check(self.status)

    def finish(self, state: RunState, error: str | None = None) -> Status:
        self._display.close()
        self._watchdog.check_info_keys()
        self._watchdog.check_intervention_key()
        is_unwritable = state != "finished" and self._supervisor.manifest.folder.storage.outage
        with (
            contextlib.suppress(RunFailed) if error or is_unwritable else contextlib.nullcontext()
        ):  # such as a full disk
            self._refresh(state, error)
            self._record()
        return self.status

    def close(self) -> None:
        self._display.close()
        self._metrics_writer.close()

    def _live_state(self) -> RunState:
        pool = self._supervisor.pool
        has_actor = any(worker.location for worker in pool.with_role("actor"))  # the others may be waiting for a node
        is_up = self.status.state == "running" or all(
            w.location or (w.role == "actor" and has_actor) for w in pool.workers
        )
        return "running" if is_up and self._supervisor.steps.is_known else "starting"

    def _refresh(self, state: RunState, error: str | None = None) -> None:
        self.status = self._current_status(state, error)
        self._exporter.publish(self.status.run_dir.name, self._metrics.compute(self.status, monotonic=True))
        self._live_files.write(self.status, self._exporter.text())

    def _current_status(self, state: RunState, error: str | None = None) -> Status:
        supervisor, counters = self._supervisor, self._supervisor.counters
        live = state in ("starting", "running")
        rates = counters.rates(supervisor.quotas.env_steps) if supervisor.steps.is_known else Throughput()
        bottleneck = self._live_bottleneck(rates.slow_part) if live else supervisor.regime.bottlenecks[rates.slow_part]
        supervisor_status = RoleStatus(
            role="supervisor",
            host=socket.gethostname(),
            pid=os.getpid(),
            waiting_on=supervisor.waiting_on if live else None,
        )
        workers = [
            w for w in supervisor.pool.workers if w.role != "actor" or w.index < supervisor.actor_count or w.process
        ]
        changes = {
            "state": state,
            "error": error,
            "stop_reason": supervisor.stop_reason,
            "seconds": round(self.seconds, 3),
            "env_values": redacted(dict(supervisor.manifest.current.env_values)),
            "env_steps": supervisor.quotas.env_steps,
            "warmup_steps": supervisor.regime.warmup_steps,
            "updates": counters.updates,
            "replay_steps": supervisor.shards.held,
            "steps_per_second": rates.steps_per_second,
            "updates_per_second": rates.updates_per_second,
            "bottleneck": bottleneck.part,
            "advice": bottleneck.advice,
            "detail": self._describe_preparation(),
            "bad_steps": self._earlier_bad_steps + counters.bad_steps,
            "clients": supervisor.gateway.clients if live and supervisor.gateway else (),
            "roles": (
                supervisor_status,
                *(_role_status(worker, live) for worker in sorted(workers, key=lambda w: (w.role, w.index))),
            ),
        }
        if supervisor.experiment.config.may_have_interventions:
            changes["intervention_rate"] = counters.intervention_rate
        if counters.recent_episodes:
            changes["episode_return"] = fmean(episode.total_reward for episode in counters.recent_episodes)
            changes["success_rate"] = counters.success_rate
        if counters.evaluation:
            changes["eval_return"] = counters.evaluation.mean_return
            changes["eval_success_rate"] = counters.evaluation.success_rate
            changes |= {
                "eval_bad_episodes": counters.evaluation.faults,
                "eval_cut_episodes": counters.evaluation.cut_off,
            }
        if not supervisor.steps.is_known:  # the figures from before the resume are newer than its checkpoint's
            del changes["env_steps"], changes["replay_steps"]
        status = self.status.model_copy(update=changes | ({} if live else {"metrics_url": None}))
        found = self._diagnostician.diagnose(
            status, counters.learner_metrics, counters.scores, counters.recent_episodes
        )
        return status.model_copy(update={"diagnosis": found})

    def _describe_preparation(self) -> str:
        needs, learner = self._supervisor.experiment.needs, self._supervisor.learner
        regime = self._supervisor.regime
        if learner and regime.collects_steps and learner.updates < regime.pretrain_updates:
            return f"pretraining: {learner.updates:,}/{regime.pretrain_updates:,} updates"
        if not learner or learner.prepared >= needs.preparation_updates:
            return ""
        losses = "".join(f", {name} {value:.3g}" for name, value in learner.metrics.items() if name.endswith("loss"))
        return f"{needs.preparation_name}: {learner.prepared:,}/{needs.preparation_updates:,} updates{losses}"

    def _live_bottleneck(self, slow_part: SlowPart) -> Bottleneck:
        """The measured one, unless a role that is missing or starting explains the measurement."""
        supervisor, config = self._supervisor, self._supervisor.experiment.config
        if outage := supervisor.manifest.folder.storage.outage:
            return Bottleneck("replay", f"the bucket does not answer: {outage}")
        is_placed = all(worker.location for worker in supervisor.pool.with_role("learner"))
        if not is_placed or not (learner := supervisor.learner):
            return Bottleneck("learner", "it is starting, or waits for a node")
        if None in supervisor.shards.directory:
            return Bottleneck("replay", "a shard is starting, or waits for a node")
        if learner.prepared < supervisor.experiment.needs.preparation_updates:
            return Bottleneck("learner", f"it is {supervisor.experiment.needs.preparation_name}")
        is_due = supervisor.regime.updates_due(supervisor.quotas.env_steps) > learner.updates
        if is_due and learner.starved_at is None and not learner.has_updated:
            return Bottleneck("learner", "it is compiling its first update")
        measured = supervisor.regime.bottlenecks[slow_part]
        if measured.part == "actors" and config.listen and not supervisor.actor_count:
            return Bottleneck("actors", "the clients set the pace" if self.status.clients else "no client is connected")
        if measured.part == "actors" and config.runtime == "inline":
            return Bottleneck(
                "actors", "inline they take turns with the learner: use --runtime ray, or raise --actors.envs"
            )
        unplaced = any(worker.process and not worker.location for worker in supervisor.pool.with_role("actor"))
        if measured.part == slow_part == "actors" and unplaced and config.cluster:
            return Bottleneck("actors", "some have no place on the cluster: add nodes, or lower --actors.cpus")
        return measured

    def _record(self) -> None:
        """An evaluation goes into the history once, and not again with every later row."""
        evaluation = self._supervisor.counters.evaluation
        is_new, self._evaluation, self._recorded_at = evaluation != self._evaluation, evaluation, time.monotonic()
        metric_values = self._metrics.compute(self.status, monotonic=False)
        metric_values = [each for each in metric_values if is_new or not each.metric.name.startswith("eval_")]
        self._metrics_writer.write(self.status.position, metric_values, durable=is_new or not self.status.is_live)
        if is_new and self._supervisor.experiment.config.eval.images:
            with contextlib.suppress(OSError):  # no episode ended well
                png = self._supervisor.manifest.folder.evaluation_images.read_bytes()
                self._metrics_writer.write_image(self.status.position, "eval/images", png)


def _role_status(worker: Worker, live: bool) -> RoleStatus:
    if live and worker.is_closing:
        waiting_on: str | None = CLOSING
    elif not live or worker.stop_requested_at is not None:
        waiting_on = None
    elif worker.process and worker.heartbeat:
        waiting_on = worker.heartbeat.waiting_on
    else:
        waiting_on = "a place on Ray" if worker.process and not worker.location else "start-up"
    location = worker.location if worker.process or worker.stop_requested_at is not None or not live else None
    return RoleStatus(
        role=worker.role,
        index=worker.index,
        host=location.host if location else None,
        pid=location.pid if location else None,
        restarts=worker.restarts,
        waiting_on=waiting_on,
        last_fault=worker.last_fault and redact_text(worker.last_fault),
    )
