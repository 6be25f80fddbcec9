"""The main loop of a run: start the runtime, and supervise until the end."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator

from volery.actors.config import MAX_ACTORS
from volery.common.errors import RunFailed
from volery.common.secrets import redact_text
from volery.common.signals import StopSignals
from volery.common.storage import ClaimLost
from volery.common.store import MemoryStore
from volery.config.experiment import Experiment
from volery.config.sizing import learner_threads
from volery.runs import commands
from volery.runs.experiments import write_config
from volery.runs.history import read_rows, scores_in
from volery.runs.lease import Lease
from volery.runs.manifest import ManifestFile
from volery.runs.status import RunState, Status
from volery.runtime.base import Backoff, Runtime, RuntimeDied
from volery.supervisor.callback import Callback, CallbackRunner
from volery.supervisor.publisher import StatusPublisher
from volery.supervisor.replay_folder import prepare_replay
from volery.supervisor.summary import log_end, log_start
from volery.supervisor.supervisor import Supervisor
from volery.telemetry.prometheus import PrometheusExporter

_MAX_POLL_SECONDS = 0.1
_STOP_SECONDS = 30.0

logger = logging.getLogger(__name__)


def run_training(
    experiment: Experiment,
    manifest: ManifestFile,
    lease: Lease,
    exporter: PrometheusExporter,
    status: Status,
    run_id: str,
    callback: Callback | None = None,
) -> Status:
    """Supervises a run whose folder is open, until it ends. Returns its last status, or raises what ended it."""
    log_start(experiment, status)
    publisher: StatusPublisher | None = None
    state: RunState
    error: Exception | None = None
    with StopSignals(on_interrupt=manifest.folder.storage.stop_waiting) as signals:
        try:
            prepare_replay(experiment, manifest, lease.epoch)
            with _runtime(experiment, run_id, signals) as runtime:
                rows = list(read_rows(manifest.folder.metrics))
                scores = scores_in(row for row in rows if row["time"] >= manifest.current.scores_since)
                supervisor = Supervisor(experiment, manifest, runtime, lease.epoch, scores)
                publisher = StatusPublisher(supervisor, status, exporter, lease.epoch, rows)
                runner = CallbackRunner(callback, supervisor) if callback else None
                del rows
                if status.stop_rule:
                    supervisor.end_early(status.stop_rule)
                try:
                    state = _supervise(supervisor, publisher, runner, runtime, signals)
                except Exception as failure:
                    while not isinstance(failure, RuntimeDied) and supervisor.wind_down():
                        runtime.advance(_MAX_POLL_SECONDS)
                    raise
                finally:
                    supervisor.pool.kill_all()
                    runtime.close()
                    if runner:
                        runner.release()
            if runner and not supervisor.failure:
                runner.finish(*publisher.snapshot(state))
            if supervisor.failure:
                raise supervisor.failure
        except KeyboardInterrupt:
            state = "stopped"
        except Exception as caught:
            state, error = "failed", caught
            if not lease.held:  # that is the real cause of a missing file or a failed role
                error = ClaimLost(f"{manifest.folder} was taken over by another supervisor, moved or deleted.")
            elif manifest.current.env_values and isinstance(error, RunFailed):
                logger.warning(
                    "a callback has set %s in the envs. If that is the cause, resume with --forget-env-values.",
                    ", ".join(manifest.current.env_values),
                )
            logger.error("%s", error, exc_info=not isinstance(error, RunFailed))

        message = None if error is None else redact_text(str(error) or repr(error))
        is_held = lease.held
        if manifest.folder.storage.outage:
            logger.warning("the bucket has no last status. Once it is back: volery resume %s", manifest.folder)
        if is_held and publisher:
            status = publisher.finish(state, message)
        elif is_held:
            status = status.model_copy(update={"state": state, "error": message})
            with contextlib.suppress(RunFailed):
                status.write(manifest.folder)
        if publisher:
            publisher.close()
    if error:
        raise error
    log_end(status)
    return status


@contextlib.contextmanager
def _runtime(experiment: Experiment, run_id: str, signals: StopSignals) -> Iterator[Runtime]:
    config = experiment.config
    if config.runtime == "inline":
        from volery.runtime.inline import inline_runtime
        from volery.runtime.redis_store import RedisStore

        store = RedisStore(config.redis, run_id) if config.redis else MemoryStore()
        threads, hang_seconds = learner_threads(experiment), config.recovery.hang_seconds
        with inline_runtime(store, threads, hang_seconds, config.seed, lambda: signals.received) as runtime:
            yield runtime
    else:
        from volery.runtime.ray.launcher import ray_session

        with ray_session(None) as is_private:
            from volery.runtime.ray.runtime import RayRuntime

            signals.install()
            yield RayRuntime(experiment, run_id, is_private)


def _supervise(
    supervisor: Supervisor,
    publisher: StatusPublisher,
    runner: CallbackRunner | None,
    runtime: Runtime,
    signals: StopSignals,
) -> RunState:
    folder, backoff = supervisor.manifest.folder, Backoff(_MAX_POLL_SECONDS, supervisor.regime.takes_turns)
    give_up_at, receive = float("inf"), commands.receiver(folder)
    while not supervisor.is_over:
        received = receive() or {}
        if not supervisor.stopping and (signals.received or commands.STOP in received):
            logger.info("stopping: waiting for the roles to save and exit (a second Ctrl-C does not wait)")
            supervisor.stopping, supervisor.expects_resume = True, signals.is_from_system
        if supervisor.stopping:
            give_up_at = min(give_up_at, time.monotonic() + _STOP_SECONDS)
        if publisher.seconds >= (supervisor.experiment.config.stop.seconds or math.inf):
            supervisor.end_early("stop.seconds")
        if time.monotonic() > give_up_at and not any(worker.is_closing for worker in supervisor.pool.workers):
            logger.warning(
                "not every role answered within %.0f s; a resume starts from the last checkpoint", _STOP_SECONDS
            )
            folder.storage.stop_waiting()
            break
        if (count := received.get(commands.SCALE)) and count <= MAX_ACTORS:
            _scale(supervisor, count)
        try:
            if supervisor.tick():
                backoff.reset()
            publisher.update()
            if runner:
                runner.poll(publisher.snapshot)
            runtime.advance(backoff.next_delay() if supervisor.layout.steps_wait_for_ticks else _MAX_POLL_SECONDS)
        except RuntimeDied as error:
            if not signals.received:
                raise
            logger.warning("%s", error)  # a job system's SIGTERM goes to Ray's processes too
            return "stopped"
    supervisor.shards.refresh()
    supervisor.steps.count_client_steps()
    is_finished = supervisor.is_complete and supervisor.checkpointer.has_final and supervisor.is_scored
    return "finished" if is_finished else "stopped"


def _scale(supervisor: Supervisor, count: int) -> None:
    if refusal := supervisor.layout.refusal_to_scale():
        logger.warning("%s, so it cannot be scaled to %d", refusal, count)
        return
    logger.info("scaling from %d actors to %d", supervisor.actor_count, count)
    supervisor.actor_count, scaled = count, supervisor.experiment.config.with_actors(count)
    write_config(supervisor.manifest.folder, scaled)
