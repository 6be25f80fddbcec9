"""Checks for problems that show only once a run is under way."""

import logging
import time

from volery.common import machine
from volery.common.errors import RunFailed
from volery.runs.status import Status
from volery.supervisor.supervisor import Supervisor
from volery.telemetry.terminal import status_fields

_FIRST_SIZE_CHECK_STEPS = 2_000
_INFO_CHECK_EPISODES, _INTERVENTION_CHECK_STEPS = 5, 1_000

logger = logging.getLogger(__name__)


class Watchdog:
    """Warns of a stall, of replay outgrowing memory, and of info keys that never appear."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._next_size_check_steps, self._checks_info = _FIRST_SIZE_CHECK_STEPS, True
        self._checks_interventions = True
        self._progress, self._stalled_since = (-1, 0.0), time.monotonic()

    def check(self, status: Status) -> None:
        self._check_for_stall(status)
        self._check_replay_size()
        self.check_info_keys()
        if status.env_steps >= _INTERVENTION_CHECK_STEPS:
            self.check_intervention_key()

    def _check_replay_size(self) -> None:
        """Its size was only estimated: episodes may be shorter than they seemed, and images may compress less."""
        shards, experiment = self._supervisor.shards, self._supervisor.experiment
        steps = min(experiment.config.replay.capacity, experiment.config.steps)
        if not self._next_size_check_steps < shards.held < steps or experiment.config.cluster:
            return
        self._next_size_check_steps = 2 * shards.held
        taken = sum(stats.bytes for stats in shards.stats if stats)
        full = taken / shards.held * steps
        if full <= 1.1 * experiment.replay_bytes + 1e6 or full - taken <= (free := machine.memory_bytes()):
            return
        fitting = int(0.5 * (free + taken) * shards.held / taken)  # a ring that grows holds its rows twice
        message = (
            f"replay would take about {full / 1e9:,.1f} GB when full, more than was estimated, and only "
            f"{free / 1e9:,.1f} GB more is available.\nFree some memory and resume, or start a run with "
            f"replay.capacity {fitting:,} or less."
        )
        if 2 * taken > free:  # it would not last until the next check
            raise RunFailed(message)
        logger.warning("%s", message)

    def check_info_keys(self) -> None:
        counters = self._supervisor.counters
        if self._checks_info and len(counters.recent_episodes) >= _INFO_CHECK_EPISODES:
            self._checks_info = False
            if self._supervisor.experiment.config.stop.success_rate is not None and counters.success_rate is None:
                logger.warning("stop.success_rate is set, but no step's info has had is_success yet")
            for key in self._supervisor.experiment.env_factory.info_keys:
                if key not in counters.info_keys:
                    logger.warning("the settings name %s, but no step's info has had a single number under it yet", key)

    def check_intervention_key(self) -> None:
        key, counters = self._supervisor.experiment.config.intervention_key, self._supervisor.counters
        if key and self._checks_interventions and counters.actor_steps and not counters.interventions:
            logger.warning("intervention_key is %s, but no step's info has had an action under it yet", key)
            self._checks_interventions = False

    def _check_for_stall(self, status: Status) -> None:
        now, learner = time.monotonic(), self._supervisor.learner
        progress = (
            status.env_steps + status.updates + (learner.prepared if learner else 0),
            self._supervisor.counters.seconds.get(("evaluator", "working"), 0.0),
        )
        if progress != self._progress:
            self._progress, self._stalled_since = progress, now
        elif now - self._stalled_since > self._supervisor.experiment.config.recovery.hang_seconds:
            self._stalled_since = now
            if learner and learner.starved_at == status.steps and not status.replay_steps:
                raise RunFailed("updates are due, but replay was lost and no steps are left. Resume with more --steps.")
            logger.warning(
                "no progress at step %s. Waiting: %s", f"{status.env_steps:,}", status_fields(status)["waiting"]
            )
