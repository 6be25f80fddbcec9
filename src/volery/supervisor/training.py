"""The main loop of a run: start the runtime, supervise until the end, and log the start and the result."""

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
from volery.config.checks import experiment_warnings
from volery.config.experiment import Experiment, describe_preprocessing, learner_threads
from volery.config.schema import NO_ENV_LABELS
from volery.runs import commands
from volery.runs.experiments import write_config
from volery.runs.folder import RunFolder
from volery.runs.history import read_rows, scores_in
from volery.runs.lease import Lease
from volery.runs.manifest import ManifestFile
from volery.runs.status import RunState, Status
from volery.runs.translators import describe_translation
from volery.runtime.base import Backoff, Runtime, RuntimeDied
from volery.supervisor.callback import Callback, CallbackRunner
from volery.supervisor.publisher import StatusPublisher
from volery.supervisor.replay_folder import prepare_replay
from volery.supervisor.supervisor import Supervisor
from volery.telemetry.prometheus import PrometheusExporter
from volery.telemetry.terminal import status_fields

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
    with StopSignals() as signals:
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
        if lease.held and publisher:
            status = publisher.finish(state, message)
        elif lease.held:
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
    is_colocated = supervisor.experiment.config.actors.colocate  # then no step waits for a tick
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
            break
        if (count := received.get(commands.SCALE)) and count <= MAX_ACTORS:
            _scale(supervisor, count)
        try:
            if supervisor.tick():
                backoff.reset()
            publisher.update()
            if runner:
                runner.poll(publisher.snapshot)
            runtime.advance(_MAX_POLL_SECONDS if is_colocated else backoff.next_delay())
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
    if supervisor.experiment.config.actors.colocate:
        logger.warning("a colocated run has one actor, so it cannot be scaled to %d", count)
        return
    if not supervisor.experiment.config.has_env:
        logger.warning("a run without an environment has no actors, so it cannot be scaled to %d", count)
        return
    logger.info("scaling from %d actors to %d", supervisor.actor_count, count)
    supervisor.actor_count, scaled = count, supervisor.experiment.config.with_actors(count)
    write_config(supervisor.manifest.folder, scaled)


def log_start(experiment: Experiment, status: Status) -> None:
    config, replay = experiment.config, experiment.config.replay
    logger.info(
        "%s on %s for %s %s, seed %d", config.algorithm, status.env, f"{config.steps:,}", status.unit, config.seed
    )
    logger.info("  presets  %s", ", ".join(config.presets) or "none")
    layout = ", colocated with the learner" * config.actors.colocate
    has_actors = config.actors.count and experiment.regime.collects_steps
    actors = f"{config.actors.count} x {config.actors.envs} envs{layout}" if has_actors else "none"
    logger.info("  actors   %s, %s runtime", actors, config.runtime)
    if config.listen:
        logger.info("  clients  at %s, with the token in %s/token", config.listen, RunFolder(status.run_dir))
    if not config.has_env:
        logger.info("  actions  %s", experiment.spec.action_space)
    if experiment.agents > 1:
        logger.info("  agents   up to %d in each env, with one policy; each agent's step counts", experiment.agents)
    if experiment.elsewhere:
        kwargs = f", with its own {', '.join(config.eval.env_kwargs)}" * bool(config.eval.env_kwargs)
        logger.info("  eval     in %s%s", experiment.elsewhere.config.env, kwargs)
    for line in describe_preprocessing(experiment.spec, config.algo.normalize_observations):
        logger.info("  input    %s", line)
    if config.pixels.translator:
        logger.info("  input    %s", describe_translation(config.pixels))
    usual, largest = (math.ceil(size / 1e6) for size in (experiment.replay_bytes, experiment.max_replay_bytes))
    size = f"{usual:,} MB" if usual == largest else f"about {usual:,} MB; with very short episodes {largest:,} MB"
    if experiment.has_replay:
        logger.info(
            "  replay   %d x %s steps, %s at most", replay.shards, f"{replay.capacity // replay.shards:,}", size
        )
    logger.info("  folder   %s", RunFolder(status.run_dir))
    logger.info("  metrics  %s", status.metrics_url)
    for warning in experiment_warnings(experiment):
        logger.warning("%s", warning)


def log_end(status: Status) -> None:
    folder, shown = RunFolder(status.run_dir), status_fields(status)
    steps = f"{status.env_steps:,} steps and " if status.unit == "steps" else ""
    logger.info("%s at %s%s updates", status.state, steps, shown["updates"])
    if status.stop_reason:
        logger.info("ended by %s", status.stop_reason)
    if status.bad_steps:
        logger.info("bad steps: %s", shown["bad steps"])
    if status.eval_return is not None or status.eval_bad_episodes:
        logger.info("%s evaluation: mean return %s", "final" if status.state == "finished" else "last", shown["eval"])
    elif status.episode_return is not None:
        logger.info("last training episodes: mean return %s", shown["return"])
    command = "resume" if status.state != "finished" else "eval" if status.env not in NO_ENV_LABELS else "export"
    logger.info("next: volery %s %s%s", command, folder, " --out policy.onnx" * (command == "export"))
