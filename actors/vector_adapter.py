"""Adapting a Gymnasium vector env, in any autoreset mode, to `BatchedEnvs`."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from volery.actors.autoreset import FinalObservationCheck, declared_mode, how_to_declare, refuse_other_mode
from volery.actors.env_factory import AnyVectorEnv
from volery.actors.info import InfoReader
from volery.actors.masks import check_masks, with_final_mask
from volery.actors.step_result import (
    InvalidStep,
    PrecisionCheck,
    StepResult,
    empty_result,
    validate_flags,
    validate_info,
    validate_obs,
    validate_rewards,
)
from volery.common.errors import UserError
from volery.common.spec import Array, Columns, Spec


class VectorEnvAdapter:
    """A Gymnasium vector env as `BatchedEnvs`.

    Not every vector env can reset a single sub-environment, so an invalid value in one resets them all.
    """

    def __init__(
        self, env: AnyVectorEnv, spec: Spec, info: InfoReader | None = None, lives_end_episodes: bool = False
    ) -> None:
        self._info, self._precision_check = info or InfoReader(), PrecisionCheck(spec)
        self.count = env.num_envs
        self._lives_end_episodes = lives_end_episodes
        self._lives = np.zeros(self.count, int)
        self._env = env
        self._spec = spec
        self._mode = declared_mode(env)
        self._final_check = FinalObservationCheck(env)
        self._obs: Columns = {}
        self._resetting = np.zeros(self.count, bool)
        self._needs_reset = False

    def reset(self, seeds: list[int]) -> StepResult:
        return self._reset_all(seeds[0])  # sub-environment i gets seed + i

    def step(self, actions: Array) -> StepResult:
        if self._needs_reset:
            return self._reset_all()
        try:
            return check_masks(self._spec, self._step(actions.copy()))
        except InvalidStep as problem:
            result = self._reset_all()
            result.problems[0] = f"{problem}, somewhere in the vector env"
            return result

    def close(self) -> None:
        self._env.close()

    def _step(self, actions: Array) -> StepResult:
        observation, reward, terminated, truncated, info = self._env.step(actions)
        obs = final_obs = validate_obs(self._spec, observation, (self.count,))
        rewards = validate_rewards(reward)
        terminated, truncated = validate_flags("terminated", terminated), validate_flags("truncated", truncated)
        self._precision_check.add(observation)
        is_first = ended = terminated | truncated
        stepped = ~self._resetting
        if self._mode is not AutoresetMode.SAME_STEP and ended.any():
            refuse_other_mode(self._mode, info, ended & self._resetting)
        if self._mode is AutoresetMode.NEXT_STEP:
            is_first, self._resetting = self._resetting, ended
        elif ended.any() and self._mode is AutoresetMode.SAME_STEP:
            final_obs = self._with_final_observations(obs, info, ended)
            self._final_check.add(truncated & ~terminated, self._obs, final_obs, obs)
        elif ended.any():
            obs = validate_obs(self._spec, self._env.reset(options={"reset_mask": ended.copy()})[0], (self.count,))
            for name, value in obs.items():  # envs that did not end keep the observation that was stored
                value[~ended] = final_obs[name][~ended]
        self._obs = obs
        lost = self._lost_life(info) & stepped & ~ended
        result = StepResult(
            stepped, rewards, terminated | lost, truncated, final_obs, is_first | lost, obs, lost_life=lost
        )
        if self._mode is AutoresetMode.SAME_STEP:  # where an episode ended, the rest of the info is the reset's
            result.info += validate_info(self._info.read_vector(info.get("final_info"), ended))
            stepped = ~ended
        result.info += validate_info(self._info.read_vector(info, stepped))
        return result

    def _with_final_observations(self, obs: Columns, info: dict[str, Any], ended: Array) -> Columns:
        if "final_obs" not in info:
            raise UserError(
                'the vector env declares SAME_STEP autoreset, but an episode ended without info["final_obs"].\n'
                "Put each ended episode's final observation there, at its env's index. If the next step resets it, "
                f"declare: {how_to_declare(AutoresetMode.NEXT_STEP)}"
            )
        final_obs = {name: value.copy() for name, value in obs.items()}
        for index in np.flatnonzero(ended):
            for name, value in validate_obs(self._spec, with_final_mask(self._spec, info["final_obs"][index])).items():
                final_obs[name][index] = value
        return final_obs

    def _lost_life(self, info: dict[str, Any]) -> Array:
        before = self._lives
        if self._lives_end_episodes:
            self._lives = np.array(info["lives"])
        return self._lives < before

    def _reset_all(self, seed: int | None = None) -> StepResult:
        result = empty_result(self._spec, self.count)
        self._resetting = np.zeros(self.count, bool)
        try:
            observation, info = self._env.reset(seed=seed)
            self._lost_life(info)
            result.obs = validate_obs(self._spec, observation, (self.count,))
            result.is_first[:] = True
        except InvalidStep as problem:
            result.problems[0] = f"{problem} after a reset, somewhere in the vector env"
        self._needs_reset, self._obs = bool(result.problems), result.obs
        return check_masks(self._spec, result)
