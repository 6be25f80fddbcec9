"""A run from the start of its runtime to its last words."""

import contextlib
import logging
import time
from collections.abc import Iterator

from volery.actors.config import MAX_ACTORS
from volery.common.errors import RunFailed
from volery.common.secrets import hidden
from volery.common.signals import StopSignals
from volery.common.storage import ClaimLost
from volery.config.experiment import Experiment
from volery.config.sizing import learner_threads
from volery.runs import commands
from volery.runs.config_file import write_config
from volery.runs.lease import Lease
from volery.runs.manifest import ManifestFile
from volery.runs.status import State, Status
from volery.runtime.base import Runtime, RuntimeDied
from volery.runtime.patience import Patience
from volery.store.memory import MemoryStore
from volery.supervisor.announce import announce_end, announce_start
from volery.supervisor.monitor import Monitor
from volery.supervisor.replay_folder import prepare_replay
from volery.supervisor.supervisor import Supervisor
from volery.telemetry.prometheus import Exporter

_LONGEST_PAUSE_SECONDS = 0.1
_STOP_SECONDS = 30.0

logger = logging.getLogger(__name__)


def conduct(
    experiment: Experiment, manifest: ManifestFile, lease: Lease, exporter: Exporter, status: Status, run_id: str
) -> Status:
    announce_start(experiment, status)
    monitor: Monitor | None = None
    state: State
    error: Exception | None = None
    with StopSignals() as signals:
        try:
            prepare_replay(experiment, manifest, lease.epoch)
            with _runtime(experiment, run_id, signals) as runtime:
                supervisor = Supervisor(experiment, manifest, runtime, lease.epoch)
                monitor = Monitor(supervisor, status, exporter, lease.epoch)
                try:
                    state = _supervise(supervisor, monitor, runtime, lease, signals)
                except Exception as failure:
                    while not isinstance(failure, RuntimeDied) and supervisor.wind_down():
                        runtime.advance(_LONGEST_PAUSE_SECONDS)
                    raise
                finally:
                    supervisor.crew.kill_all()
                    runtime.close()
        except KeyboardInterrupt:
            state = "stopped"
        except Exception as caught:
            state, error = "failed", caught
            if not lease.held:  # and that is why a file was missing, or a role failed
                error = ClaimLost(f"{manifest.folder} was taken over by another supervisor, moved or deleted.")
            logger.error("%s", error, exc_info=not isinstance(error, RunFailed))

        message = None if error is None else hidden(str(error) or repr(error))
        if lease.held and monitor:
            status = monitor.finish(state, message)
        elif lease.held:
            status = status.model_copy(update={"state": state, "error": message})
            with contextlib.suppress(RunFailed):
                status.write(manifest.folder)
        if monitor:
            monitor.close()
    if error:
        raise error
    announce_end(status)
    return status


@contextlib.contextmanager
def _runtime(experiment: Experiment, run_id: str, signals: StopSignals) -> Iterator[Runtime]:
    config = experiment.config
    if config.runtime == "inline":
        from volery.runtime.inline import inline_runtime
        from volery.store.redis import RedisStore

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


def _supervise(supervisor: Supervisor, monitor: Monitor, runtime: Runtime, lease: Lease, signals: StopSignals) -> State:
    folder, patience = supervisor.manifest.folder, Patience(_LONGEST_PAUSE_SECONDS, supervisor.pacing.in_rounds)
    give_up_at = float("inf")
    while not supervisor.is_over:
        lease.check()
        if not supervisor.stopping and (signals.received or commands.take(folder, commands.STOP) is not None):
            logger.info("stopping: waiting for the roles to save and leave (a second Ctrl-C does not wait)")
            supervisor.stopping, give_up_at = True, time.monotonic() + _STOP_SECONDS
        if time.monotonic() > give_up_at and not any(member.is_closing for member in supervisor.crew.members):
            logger.warning(
                "not every role answered within %.0f s; a resume starts from the last checkpoint", _STOP_SECONDS
            )
            break
        if (count := commands.take(folder, commands.SCALE)) and count <= MAX_ACTORS:
            _scale(supervisor, count)
        try:
            if supervisor.tick():
                patience.rewarded()
            monitor.update()
            runtime.advance(patience.pause())
        except RuntimeDied as error:
            if not signals.received:
                raise
            logger.warning("%s", error)  # a job system's SIGTERM goes to Ray's processes too
            return "stopped"
    supervisor.shards.refresh()
    is_finished = supervisor.is_complete and supervisor.checkpointer.has_last and supervisor.is_scored
    return "finished" if is_finished else "stopped"


def _scale(supervisor: Supervisor, count: int) -> None:
    logger.info("scaling from %d actors to %d", supervisor.actor_count, count)
    supervisor.actor_count, scaled = count, supervisor.experiment.config.with_actors(count)
    write_config(supervisor.manifest.folder, scaled)
