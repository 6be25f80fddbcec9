"""A vector env, in any autoreset mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from volery.actors import info as infos
from volery.actors.outcome import BadNumber, Outcome, blank, checked_obs, checked_rewards
from volery.actors.source import AnyVectorEnv
from volery.common.episode import SUCCESS_KEY
from volery.common.spec import Array, Spec


class VectorAdapter:
    """Not every vector env can reset one member alone, so a bad number here resets them all."""

    def __init__(
        self, env: AnyVectorEnv, spec: Spec, info_keys: Sequence[str] = (), lives_end_episodes: bool = False
    ) -> None:
        self._info_keys = tuple({SUCCESS_KEY, *info_keys})
        self.count = env.num_envs
        self._lives_end_episodes = lives_end_episodes
        self._lives = np.zeros(self.count, int)
        self._env = env
        self._spec = spec
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resetting = np.zeros(self.count, bool)
        self._unreset = False

    def reset(self, seeds: list[int]) -> Outcome:
        return self._reset_all(seeds[0])  # member i gets seed + i

    def step(self, actions: Array) -> Outcome:
        if self._unreset:
            return self._reset_all()
        try:
            return self._step(actions.copy())
        except BadNumber as problem:
            outcome = self._reset_all()
            outcome.problems[0] = f"{problem}, somewhere in the vector env"
            return outcome

    def close(self) -> None:
        self._env.close()

    def _step(self, actions: Array) -> Outcome:
        observation, reward, terminated, truncated, info = self._env.step(actions)
        obs = reached = checked_obs(self._spec, observation, (self.count,))
        rewards = checked_rewards(reward)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        began = ended = terminated | truncated
        stepped = ~self._resetting
        if self._mode is AutoresetMode.NEXT_STEP:
            began, self._resetting = self._resetting, ended
        elif ended.any() and self._mode is AutoresetMode.SAME_STEP:
            reached = {name: value.copy() for name, value in obs.items()}
            for index in np.flatnonzero(ended):
                for name, value in checked_obs(self._spec, info["final_obs"][index]).items():
                    reached[name][index] = value
        elif ended.any():
            obs = checked_obs(self._spec, self._env.reset(options={"reset_mask": ended.copy()})[0], (self.count,))
        lost = self._lost_life(info) & stepped & ~ended
        outcome = Outcome(stepped, rewards, terminated | lost, truncated, reached, began | lost, obs, lost_life=lost)
        if self._mode is AutoresetMode.SAME_STEP:  # where an episode ended, the rest of the info is the reset's
            outcome.info += infos.of_many(info.get("final_info"), self._info_keys, ended)
            stepped = ~ended
        outcome.info += infos.of_many(info, self._info_keys, stepped)
        return outcome

    def _lost_life(self, info: dict[str, Any]) -> Array:
        before = self._lives
        if self._lives_end_episodes:
            self._lives = np.array(info["lives"])
        return self._lives < before

    def _reset_all(self, seed: int | None = None) -> Outcome:
        outcome = blank(self._spec, self.count)
        self._resetting = np.zeros(self.count, bool)
        try:
            observation, info = self._env.reset(seed=seed)
            self._lost_life(info)
            outcome.obs = checked_obs(self._spec, observation, (self.count,))
            outcome.began[:] = True
        except BadNumber as problem:
            outcome.problems[0] = f"{problem} after a reset, somewhere in the vector env"
        self._unreset = bool(outcome.problems)
        return outcome
