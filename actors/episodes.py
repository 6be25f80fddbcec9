"""Keeping score of episodes, and of the bad numbers that cut them short."""

from collections import defaultdict

import numpy as np

from volery.actors.step_result import StepResult
from volery.common.errors import RunFailed
from volery.common.metrics import EpisodeStats

MAX_BAD_STREAK = 20
RECOVERED_AFTER_STEPS = 10
"""An environment that fails again within fewer good steps than this is failing constantly."""


class EpisodeTracker:
    def __init__(self, env_id: str, count: int) -> None:
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, np.int64)
        self.bad_steps = 0
        self.last_bad_step: str | None = None
        self.info_keys: set[str] = set()
        self._env_id = env_id
        self._streaks = np.zeros(count, np.int64)
        self._info: defaultdict[int, dict[str, tuple[float, int, float]]] = defaultdict(dict)  # sum, count, last

    def add(self, result: StepResult) -> list[tuple[int, EpisodeStats]]:
        """Each episode that this call ended, with its env. One that a bad number cut short is forgotten."""
        np.add(self.returns, result.reward, out=self.returns, where=result.stepped)
        self.lengths += result.stepped
        for env, key, value in result.info:
            self.info_keys.add(key)
            total, count, _ = self._info[env].get(key, (0.0, 0, 0.0))
            self._info[env][key] = total + value, count + 1, value
        ended = result.stepped & (result.terminated | result.truncated)
        over = ((ended | result.is_first) > result.lost_life).nonzero()[0].tolist()
        if not over and not result.problems:
            return []
        self._streaks[ended | (self.lengths >= RECOVERED_AFTER_STEPS)] = 0
        for env, problem in result.problems.items():
            self._note(env, problem)
        episodes = [(env, self.end(env)) for env in over if self.lengths[env]]
        return [(env, episode) for env, episode in episodes if ended[env]]

    def end(self, env: int) -> EpisodeStats:
        info = {key: (total / count, last) for key, (total, count, last) in self._info.pop(env, {}).items()}
        episode = EpisodeStats(float(self.returns[env]), int(self.lengths[env]), info)
        self.returns[env] = self.lengths[env] = 0
        return episode

    def _note(self, env: int, problem: str) -> None:
        self.bad_steps += 1
        self.last_bad_step = f"{self._env_id}, env {env}, step {self.lengths[env] + 1} of its episode: {problem}"
        self._streaks[env] += 1
        if self._streaks[env] >= MAX_BAD_STREAK:
            raise RunFailed(
                f"{self.last_bad_step}.\nSuch a fault came early in each of its last {MAX_BAD_STREAK} episodes. "
                "Mend the environment or its spaces; `volery check` tries them."
            )
