"""Warning of what only shows once a run is under way."""

import logging
import time

from volery.common.errors import RunFailed
from volery.runs.status import Status
from volery.supervisor.supervisor import Supervisor
from volery.telemetry.terminal import facts

_STEPS_TO_JUDGE_SIZE = 2_000
_EPISODES_TO_JUDGE_INFO = 5

logger = logging.getLogger(__name__)


class Watch:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._watches_size = self._watches_info = True
        self._progress, self._stalled_since = (-1, 0.0), time.monotonic()

    def look(self, status: Status) -> None:
        self._check_for_stall(status)
        self._check_replay_size()
        self.check_info_keys()

    def _check_replay_size(self) -> None:
        """The size was only projected, and the memory checked for that."""
        shards, experiment = self._supervisor.shards, self._supervisor.experiment
        if self._watches_size and shards.held > _STEPS_TO_JUDGE_SIZE:
            self._watches_size = False
            steps = min(experiment.config.replay.capacity, experiment.config.steps)
            full = sum(stats.bytes for stats in shards.stats if stats) / shards.held * steps
            if full > 1.1 * experiment.replay_bytes + 1e6:
                logger.warning("replay will take about %s MB when full, more than was projected", f"{full / 1e6:,.0f}")

    def check_info_keys(self) -> None:
        tally = self._supervisor.tally
        if self._watches_info and len(tally.recent_episodes) >= _EPISODES_TO_JUDGE_INFO:
            self._watches_info = False
            for key in self._supervisor.experiment.source.info_keys:
                if key not in tally.info_keys:
                    logger.warning("the settings name %s, but no step's info has had a single number under it yet", key)

    def _check_for_stall(self, status: Status) -> None:
        now, learner = time.monotonic(), self._supervisor.learner
        progress = status.env_steps + status.updates, self._supervisor.tally.seconds.get(("evaluator", "working"), 0.0)
        if progress != self._progress:
            self._progress, self._stalled_since = progress, now
        elif now - self._stalled_since > self._supervisor.experiment.config.recovery.hang_seconds:
            self._stalled_since = now
            if learner and learner.starved_at == status.steps and not status.replay_steps:
                raise RunFailed("updates are due, but replay was lost and no steps are left. Resume with more --steps.")
            logger.warning("no progress at step %s. Waiting: %s", f"{status.env_steps:,}", facts(status)["waiting"])
