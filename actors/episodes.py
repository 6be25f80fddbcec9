"""Tracking the returns and lengths of episodes, and the invalid steps that cut them short."""

from collections import defaultdict

import numpy as np

from volery.actors.step_result import StepResult
from volery.common.errors import RunFailed
from volery.common.metrics import EpisodeStats

MAX_INVALID_STREAK = 20
RECOVERED_AFTER_STEPS = 10
"""An invalid step that follows fewer valid steps than this counts towards an environment's streak."""


class EpisodeTracker:
    """Sums up each environment's current episode. Raises RunFailed if an environment keeps returning invalid steps."""

    def __init__(self, env_id: str, count: int) -> None:
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, np.int64)
        self.bad_steps = 0
        self.last_bad_step: str | None = None
        self.info_keys: set[str] = set()
        self._env_id = env_id
        self._invalid_streaks = np.zeros(count, np.int64)
        self._info: defaultdict[int, dict[str, tuple[float, int, float]]] = defaultdict(dict)  # sum, count, last

    def add(self, result: StepResult) -> list[tuple[int, EpisodeStats]]:
        """Returns (env, stats) for each episode that ended. An episode that an invalid step cut short is dropped."""
        np.add(self.returns, result.reward, out=self.returns, where=result.stepped)
        self.lengths += result.stepped
        for env, key, value in result.info:
            self.info_keys.add(key)
            total, count, _ = self._info[env].get(key, (0.0, 0, 0.0))
            self._info[env][key] = total + value, count + 1, value
        ended = result.stepped & (result.terminated | result.truncated)
        closed = ((ended | result.is_first) > result.lost_life).nonzero()[0].tolist()
        if not closed and not result.problems:
            return []
        self._invalid_streaks[ended | (self.lengths >= RECOVERED_AFTER_STEPS)] = 0
        for env, problem in result.problems.items():
            self._count_invalid_step(env, problem)
        episodes = [(env, self.end(env)) for env in closed if self.lengths[env]]
        return [(env, episode) for env, episode in episodes if ended[env]]

    def end(self, env: int) -> EpisodeStats:
        info = {key: (total / count, last) for key, (total, count, last) in self._info.pop(env, {}).items()}
        episode = EpisodeStats(float(self.returns[env]), int(self.lengths[env]), info)
        self.returns[env] = self.lengths[env] = 0
        return episode

    def _count_invalid_step(self, env: int, problem: str) -> None:
        self.bad_steps += 1
        self.last_bad_step = f"{self._env_id}, env {env}, step {self.lengths[env] + 1} of its episode: {problem}"
        self._invalid_streaks[env] += 1
        if self._invalid_streaks[env] >= MAX_INVALID_STREAK:
            raise RunFailed(
                f"{self.last_bad_step}.\n"
                f"An invalid value came early in each of its last {MAX_INVALID_STREAK} episodes. "
                "Fix the environment or its spaces, and test them with `volery check`."
            )
