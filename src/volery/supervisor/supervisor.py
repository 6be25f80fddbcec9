"""The supervisor: reads the heartbeats, decides what the run does next, and publishes that as the control state."""

import contextlib
import logging
import time
from collections.abc import Sequence
from typing import Any

from volery.common.errors import RunFailed
from volery.common.messages import (
    CONTROL_KEY,
    ActorReport,
    ControlState,
    EvaluatorReport,
    GatewayReport,
    Heartbeat,
    LearnerReport,
    StepQuota,
    Version,
    VersionRange,
    heartbeat_key,
    quota_key,
    weights_key,
)
from volery.common.store import StoreClient, StoreUnavailable, marker_key
from volery.config.experiment import Experiment
from volery.config.regimes import Regime
from volery.runs.history import Score
from volery.runs.manifest import ManifestFile
from volery.runs.policies import FIRST_POLICY
from volery.runtime.base import Runtime
from volery.supervisor.checkpointer import Checkpointer
from volery.supervisor.counters import Counters, actor_report
from volery.supervisor.curriculum import Curriculum, EnvChangeFailed
from volery.supervisor.evaluations import EvaluationScheduler, latest_position, rules_met
from volery.supervisor.layouts import layout_for
from volery.supervisor.quotas import ActorQuota, QuotaAllocator
from volery.supervisor.shards import ShardMonitor
from volery.supervisor.step_counter import CheckpointedStepCounter, StepCounter
from volery.supervisor.workers import ROLES_WITH_ENVS, Worker, WorkerPool, job_for

_HEARTBEATS: dict[str, type[Heartbeat[Any]]] = {
    "actor": Heartbeat[ActorReport],
    "gateway": Heartbeat[GatewayReport],
    "learner": Heartbeat[LearnerReport],
    "evaluator": Heartbeat[EvaluatorReport],
}
_MAX_TICK_SECONDS = 1.0  # a longer gap is the supervisor's own, as when a laptop sleeps, and no role's hang
_MAX_CHUNK_BYTES = 4 << 20
_MIN_GATEWAY_SECONDS = 2.0  # so that reconnecting clients deliver their steps, and hear that the run has ended

logger = logging.getLogger(__name__)


class Supervisor:
    """Keeps a run going: restarts roles, allocates step quotas, and requests checkpoints and evaluations."""

    def __init__(
        self, experiment: Experiment, manifest: ManifestFile, runtime: Runtime, epoch: int, scores: Sequence[Score] = ()
    ) -> None:
        """`scores` are those of the run's earlier starts."""
        self.experiment = experiment
        self.manifest = manifest
        self.stopping = False
        self.expects_resume = False
        """Whether it stops for a failure or a signal, and not because the user wants no more steps."""
        self.stop_reason: str | None = None
        self.ends_early = False
        """Whether a `stop.*` setting has ended the training."""
        self.failure: RunFailed | None = None
        """What the run fails with, once it has stopped in good order."""
        self.curriculum = Curriculum(manifest)
        self.store_down_seconds = 0.0

        config = self._config = experiment.config
        self.layout = layout_for(config)
        self.pool = WorkerPool(
            config.recovery, epoch, lambda w: runtime.launch(job_for(w, experiment, manifest, epoch))
        )
        shards = [self.pool.add("shard", index) for index in range(len(experiment.layouts()))]
        self.shards = ShardMonitor(shards, runtime.connect, self._on_heartbeat)
        last = manifest.newest_intact()
        self.quotas = QuotaAllocator(last.env_steps if last else 0)
        self.counters = Counters(last.updates if last else 0, last.episodes if last else 0, scores)
        step_counter = StepCounter if experiment.has_replay else CheckpointedStepCounter
        self.steps = step_counter(experiment, manifest, self.shards, self.quotas, is_resumed=epoch > 1)
        self.checkpointer = Checkpointer(experiment, manifest, self.shards, epoch, last)
        self.actor_count = config.actors.count
        self._scale_actors()
        self._learner = self.pool.add("learner")
        self._learner.colocated = self.layout.in_learner
        self._gateway = self.pool.add("gateway") if config.listen else None
        evaluated_at = latest_position(self.counters.scores, self.regime)
        has_first = manifest.folder.policy(FIRST_POLICY).exists() and not manifest.current.scores_since
        if evaluated_at is None and last and last.updates and not has_first:
            evaluated_at = 0
        self._evaluations = (
            EvaluationScheduler(config, self.regime, self.pool, evaluated_at) if config.eval.every else None
        )
        self._judged_scores, self._random_steps = len(scores), experiment.random_steps

        self._store = StoreClient(runtime.store, "supervisor")
        self._store_has_answered = False
        self._max_chunk_steps = max(1, _MAX_CHUNK_BYTES // experiment.row_bytes)
        if config.callback and config.is_deterministic:  # where no clock makes an actor send its steps
            self._max_chunk_steps = min(self._max_chunk_steps, config.steps_per_callback)
        self._ticked_at = time.monotonic()

    def tick(self) -> bool:
        """One pass of the loop. Returns True if steps were allocated or stored, so the next should follow soon."""
        env_steps = self.quotas.env_steps
        self._scale_actors()
        self._restart_workers(self._read_heartbeats())
        self._check_reward_keys()
        self._follow_curriculum()
        self._apply_stop_rules()
        self.steps.poll(self.counters.updates)
        allocated = self._allocate()
        self._checkpoint()
        self._evaluate()
        if self._is_saved and (self.stopping or self.is_scored):
            self._stop_last_roles()
        self._publish_control_state()
        return allocated or self.quotas.env_steps > env_steps

    def stop(self, reason: str) -> None:
        """Saves the run and ends it, to be resumed."""
        if not (self.stopping or self.is_complete):
            self.stopping, self.stop_reason = True, reason

    def end_early(self, rule: str) -> None:
        """Finishes the run as if it had taken all its steps."""
        if not (self.stopping or self.ends_early or self.is_complete):
            logger.info("%s is reached, so training ends", rule)
            self.ends_early, self.stop_reason = True, rule

    def fail(self, failure: RunFailed) -> None:
        self.stopping, self.expects_resume, self.failure = True, True, self.failure or failure

    def wind_down(self) -> bool:
        """One pass after a failure, so that environments are closed and not killed. Returns False once they are."""
        for worker in self.pool.workers:
            if worker.has_envs:
                self.pool.request_stop(worker, at_once=True)
        self.pool.kill_all(with_envs=False)
        with contextlib.suppress(RunFailed):  # the first failure is the one to report
            list(self.pool.reap(self._read_heartbeats()))
            self._post_quotas()
        return not self.store_down_seconds and any(worker.process for worker in self.pool.workers)

    @property
    def regime(self) -> Regime:
        return self.steps.regime

    @property
    def position(self) -> int:
        return self.regime.position(self.quotas.env_steps, self.counters.updates)

    @property
    def learner(self) -> LearnerReport | None:
        return self._learner.heartbeat.report if self._learner.process and self._learner.heartbeat else None

    @property
    def waiting_on(self) -> str | None:
        return "the store" if self.store_down_seconds else "the bucket" if self.manifest.folder.storage.outage else None

    @property
    def is_over(self) -> bool:
        """The run is saved, and the roles that have environments have exited."""
        has_envs = any(self.pool.with_role(role) for role in ROLES_WITH_ENVS)
        return self._is_saved and self.steps.is_settled and not has_envs

    @property
    def _is_saved(self) -> bool:
        """The last checkpoint is committed, or there is nothing for it to hold."""
        return self.checkpointer.has_final or (self.stopping and not (self.learner or self.checkpointer.is_busy))

    @property
    def is_complete(self) -> bool:
        """Every step is stored, and the weights hold every update. Or a rule has ended the training."""
        is_trained = self.ends_early or self.regime.is_complete(self.quotas.env_steps, self.counters.updates)
        return self.steps.is_known and is_trained

    @property
    def is_scored(self) -> bool:
        """The final evaluation is done, or none is wanted."""
        return self._evaluations is None or bool(self.counters.evaluation and self.counters.evaluation.request.final)

    @property
    def gateway(self) -> GatewayReport | None:
        worker = self._gateway
        return worker.heartbeat.report if worker and worker.process and worker.heartbeat else None

    @property
    def _has_all_steps(self) -> bool:
        return self.ends_early or self.quotas.env_steps >= self.regime.total_steps

    def _stop_last_roles(self) -> None:
        if self._learner.colocated:
            self.pool.request_stop(self._learner)
        if gateway := self._gateway:
            seconds = sum(gateway.heartbeat.seconds.values()) if gateway.heartbeat else 0
            if self.stopping or seconds >= _MIN_GATEWAY_SECONDS:
                self.pool.request_stop(gateway)

    def _scale_actors(self) -> None:
        wanted = 0 if self.stopping or self._has_all_steps else self.layout.actor_workers(self.actor_count)
        present = {worker.index: worker for worker in self.pool.with_role("actor") if worker.role == "actor"}
        for index in set(range(wanted)) - set(present):
            self.pool.add("actor", index)
        for index, worker in present.items():
            if index >= wanted:
                self.pool.request_stop(worker)

    def _read_heartbeats(self) -> float:
        """Returns the elapsed time that counts towards hangs: none while the store or the bucket is unavailable."""
        is_available = self._sync()
        now = time.monotonic()
        elapsed, self._ticked_at = now - self._ticked_at, now
        self.store_down_seconds = 0.0 if is_available else self.store_down_seconds + elapsed
        for worker in self.pool.workers:
            if worker.process and worker.role in _HEARTBEATS:
                self._on_heartbeat(
                    worker, self._store.watch(heartbeat_key(worker.incarnation), _HEARTBEATS[worker.role])
                )
        return min(elapsed, _MAX_TICK_SECONDS) if is_available and not self.waiting_on else 0.0

    def _on_heartbeat(self, worker: Worker, heartbeat: Heartbeat[Any] | None) -> None:
        previous = worker.heartbeat
        if heartbeat and worker.receive_heartbeat(heartbeat):
            self.counters.add(worker, previous, heartbeat)
            if worker.runs("actor") and (report := actor_report(heartbeat)):
                self.quotas.by_incarnation[worker.incarnation].follow(report)

    def _sync(self) -> bool:
        try:
            self._store.sync()
        except StoreUnavailable as error:
            if self.store_down_seconds == 0 and self._store_has_answered:
                logger.warning("waiting for the store: %s", error)
            if self.store_down_seconds > self._config.recovery.start_seconds:
                raise RunFailed(
                    f"the store has been unavailable for {self.store_down_seconds:.0f} s: {error}"
                ) from error
            return False
        self._store_has_answered = True
        return True

    def _restart_workers(self, elapsed_seconds: float) -> None:
        for worker in self.pool.reap(elapsed_seconds):
            for key in heartbeat_key, quota_key, weights_key:
                self._store.remove(key(worker.incarnation))
            self._store.remove(marker_key(str(worker.incarnation)))
            if worker.role == "learner":
                self.checkpointer.abandon()
            if worker.runs("actor"):
                self.steps.retire(worker.index, worker.incarnation, will_restart=worker.stop_requested_at is None)
        for worker in self.pool.start_due():
            if worker.runs("actor"):
                self.quotas.by_incarnation[worker.incarnation] = ActorQuota(worker.index)

    def _check_reward_keys(self) -> None:
        """A key may be absent from a step, but not from the whole run. Actors find a misspelt one sooner."""
        missing = [key for key in self.experiment.env_factory.reward_keys if key not in self.counters.info_keys]
        has_seen_most = 2 * self.counters.actor_steps > self._config.steps
        if missing and has_seen_most and self.is_complete and self.checkpointer.has_final:
            raise RunFailed(
                f"{missing[0]} was to be learned from, but no info had a number under it in "
                f"{self.counters.actor_steps:,} steps.\n`volery check` lists the keys that the environment gives."
            )

    def _follow_curriculum(self) -> None:
        reports = (actor_report(worker.heartbeat) for worker in self.pool.with_role("actor") if worker.process)
        try:
            self.curriculum.poll((report.env_change for report in reports if report), self.quotas.env_steps)
        except EnvChangeFailed as failure:
            self.fail(failure)

    def _apply_stop_rules(self) -> None:
        if len(scores := self.counters.scores) > self._judged_scores:
            self._judged_scores = len(scores)
            for rule in rules_met(self._config.stop, scores):
                self.end_early(rule)

    def _allocate(self) -> bool:
        regime, oldest = self.regime, self.quotas.oldest_outstanding(self._required_weights.min_updates)
        allowed = self.layout.steps_allowed(regime, self.learner, oldest, self.actor_count)
        placed = {
            w.incarnation
            for w in self.pool.with_role("actor")
            if w.process and w.location and w.stop_requested_at is None
            if w.heartbeat or regime.allocates_to_starting_actors
        }
        return self.steps.is_known and self.quotas.allocate(
            placed, int(min(allowed, self.checkpointer.steps_allowed)), self._quota_size, self._random_steps
        )

    @property
    def _quota_size(self) -> int:
        return self.layout.quota_size(self.regime, self.quotas.env_steps, self.actor_count)

    def _checkpoint(self) -> None:
        if self.learner and self.steps.is_known:
            is_final = self.stopping or self.is_complete
            self.checkpointer.request_if_due(
                self.quotas.env_steps, self.counters.updates, is_final, self.learner.prepared
            )
        self.checkpointer.poll(self.learner, self.quotas.env_steps, self.counters.episodes)

    def _evaluate(self) -> None:
        if (evaluations := self._evaluations) is None:
            return
        evaluations.advance(position := self.position, self.is_complete or self.counters.updates > 0)
        if self.stopping or self.is_scored:
            evaluations.stop()
        elif evaluations.is_at_first(self.counters.evaluation):
            return
        elif self.checkpointer.has_final:
            if self.learner and self.learner.published == self.learner.updates:
                evaluations.request_final(position)
        elif self.steps.is_known and not self.ends_early:
            evaluations.request_if_due(position)

    @property
    def _weights(self) -> Version | None:
        return (self._learner.incarnation, self.learner.published) if self.learner else None

    @property
    def _required_weights(self) -> VersionRange:
        return self.regime.required_weights(self.quotas.env_steps, self._weights, self.counters.max_updates)

    def _publish_control_state(self) -> None:
        control = ControlState(
            shards=self.shards.directory,
            env_steps=self.quotas.env_steps if self.steps.is_known else 0,
            warmup_steps=self.regime.warmup_steps,
            chunk_steps=max(1, min(self._quota_size // 2, self._max_chunk_steps)),  # one travels while the next is made
            learner=self._learner.incarnation,
            weights=self._weights,
            required_weights=self._required_weights,
            halted=self.stopping or self.is_complete,
            has_ended=self._has_all_steps or (self.stopping and not self.expects_resume),
            checkpoint=self.checkpointer.requested,
            evaluation=self._evaluations.request if self._evaluations else None,
            env_change=self.curriculum.change,
        )
        # Or an actor could use a new quota with the weights of an older control state.
        self._store.post(CONTROL_KEY, control, send_with_every_post=True)
        self._post_quotas()

    def _post_quotas(self) -> None:
        for worker in self.pool.workers:
            if worker.process and worker.has_envs:
                self._store.post(quota_key(worker.incarnation), self._quota_for(worker))
        if self._store.needs_sync and not self.store_down_seconds:
            self._sync()

    def _quota_for(self, worker: Worker) -> StepQuota:
        quota = self.quotas.by_incarnation.get(worker.incarnation, ActorQuota(worker.index))
        stop_requested = worker.stop_requested_at is not None
        return StepQuota(
            steps=quota.allocated,
            random_steps=quota.random,
            first_step=quota.first_step,
            stop_requested=stop_requested,
            stop_now=worker.is_overdue,
        )
