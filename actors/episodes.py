"""Tracking the returns and lengths of episodes, and the invalid steps that cut them short."""

from collections import deque

import numpy as np

from volery.actors.interventions import IS_INTERVENTION
from volery.actors.step_result import StepResult
from volery.common.errors import RunFailed
from volery.common.messages import ActorReport, EnvChangeResult
from volery.common.metrics import EpisodeStats
from volery.common.spec import Array, Columns

MAX_INVALID_STREAK = 20
RECOVERED_AFTER_STEPS = 10
"""An invalid step that follows fewer valid steps than this counts towards an environment's streak."""
_MAX_STEPS_UNSTORED = 100


class EpisodeTracker:
    """Sums up each environment's current episode. Raises RunFailed if an environment keeps returning invalid steps."""

    def __init__(self, env_id: str, count: int) -> None:
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, np.int64)
        self.episodes = 0
        self.bad_steps = 0
        self.last_bad_step: str | None = None
        self.info_keys: set[str] = set()
        self._env_id = env_id
        self._invalid_streaks = np.zeros(count, np.int64)
        self._is_partial, self._ones = np.zeros(count, bool), np.ones(count, np.int64)
        self._info: Columns = {}  # [3, envs]: sum, count and last value

    def add(self, result: StepResult, max_returned: int | None = None) -> list[tuple[int, EpisodeStats]]:
        """Returns (env, stats) for each episode that ended, or for at most `max_returned` of them.

        An episode that an invalid step cut short is dropped, and so is the rest of it if the env was not reset.
        """
        if result.is_uneventful and not result.info:
            self.returns += result.reward
            self.lengths += self._ones
            return []
        np.add(self.returns, result.reward, out=self.returns, where=result.stepped)
        self.lengths += result.stepped
        for key, values in result.info.items():
            self._add_info(key, values, result.stepped & ~np.isnan(values))
        has_flag = result.terminated | result.truncated
        if not (np.count_nonzero(has_flag) or np.count_nonzero(result.is_first) or result.problems):
            return []
        ended = result.stepped & has_flag
        self._invalid_streaks[ended | (self.lengths >= RECOVERED_AFTER_STEPS)] = 0
        for env, problem in result.problems.items():
            self._count_invalid_step(env, problem)
        closed = (ended | result.is_first) > result.lost_life
        complete = np.flatnonzero(closed & ended & (self.lengths > 0) & ~self._is_partial)
        self.episodes += len(complete)
        episodes = [(env, self._stats(env)) for env in complete[:max_returned].tolist()]
        self._clear(closed)
        self._is_partial = (self._is_partial & ~closed) | result.is_partial
        return episodes

    def end(self, env: int) -> EpisodeStats:
        episode = self._stats(env)
        self._clear(env)
        return episode

    def _add_info(self, key: str, values: Array, is_present: Array) -> None:
        if key not in self._info and is_present.any():
            self.info_keys.add(key)
            self._info[key] = np.zeros((3, len(values)))
        if key in self._info:
            totals, counts, last = self._info[key]
            np.add(totals, values, out=totals, where=is_present)
            counts += is_present
            np.copyto(last, values, where=is_present)

    def _stats(self, env: int) -> EpisodeStats:
        columns = ((key, column[:, env].tolist()) for key, column in self._info.items())
        info = {key: (total / count, last) for key, (total, count, last) in columns if count}
        return EpisodeStats(float(self.returns[env]), int(self.lengths[env]), info)

    def _clear(self, envs: Array | int) -> None:
        self.returns[envs] = self.lengths[envs] = 0
        for column in self._info.values():
            column[:, envs] = 0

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


class TrainingEpisodes(EpisodeTracker):
    """An actor's tracker, which keeps the latest episodes for its report."""

    _KEPT = 32

    def __init__(self, env_id: str, count: int) -> None:
        super().__init__(env_id, count)
        self._recent: deque[EpisodeStats] = deque(maxlen=self._KEPT)
        self._steps_unstored = self._steps = self._interventions = 0
        self._has_ended, self._steps_not_reset = np.zeros(count, bool), 0
        self._had_long_first = self._is_seen_to_reset = False

    def record(self, result: StepResult) -> None:
        self._steps += len(result.stepped) if result.is_uneventful else int(np.count_nonzero(result.stepped))
        if IS_INTERVENTION in result.info:
            self._interventions += int(np.count_nonzero(result.stepped & np.isfinite(result.info[IS_INTERVENTION])))
        result = result.per_env or result
        if not self._is_seen_to_reset:
            self._refuse_missing_resets(result)
        if ended := self.add(result, self._KEPT):
            self._recent += (episode for _, episode in ended)
        if result.lacks_final_obs is None or result.stored.any():
            self._steps_unstored = 0
        elif result.lacks_final_obs.any():
            self._steps_unstored += 1
        if self._steps_unstored >= _MAX_STEPS_UNSTORED:
            raise RunFailed(
                f"{self._env_id} truncates every episode at its first step, and gives no final observation to "
                'bootstrap from.\nPut it in info["final_obs"], or return terminated if the episode is really over.'
            )

    def _refuse_missing_resets(self, result: StepResult) -> None:
        """A tensor env that does not reset itself ends an episode in every step after its first end."""
        ended = result.stepped & (result.terminated | result.truncated)
        self._is_seen_to_reset = bool((self._has_ended & result.stepped & ~ended).any())
        self._had_long_first |= bool((result.stepped & ~ended).any())
        if result.lacks_final_obs is not None and self._had_long_first and (self._has_ended & ended).any():
            self._steps_not_reset += 1
        self._has_ended |= ended
        if self._steps_not_reset >= _MAX_STEPS_UNSTORED and not self._is_seen_to_reset:
            raise RunFailed(
                f"{self._env_id} does not seem to reset itself: after an env's first episode, every step ends one.\n"
                "Wrap it so that it does, as ManiSkillVectorEnv does, or declare its real autoreset mode."
            )

    def report(
        self, acknowledged: int, acting_updates: int | None, env_change: EnvChangeResult, min_updates: int = 0
    ) -> ActorReport:
        return ActorReport(
            progress=acknowledged // RECOVERED_AFTER_STEPS,
            acknowledged=acknowledged,
            acting_updates=acting_updates,
            min_updates=min_updates,
            steps=self._steps,
            interventions=self._interventions,
            episodes=self.episodes,
            recent_episodes=tuple(self._recent),
            bad_steps=self.bad_steps,
            last_bad_step=self.last_bad_step,
            info_keys=tuple(self.info_keys),
            env_change=env_change,
        )
