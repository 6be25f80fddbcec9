"""Adapting a Gymnasium vector env, in any autoreset mode, to `BatchedEnvs`."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from volery.actors.autoreset import (
    EpisodeBoundaries,
    FinalObservationCheck,
    declared_mode,
    final_observations,
    how_to_declare,
    refuse_other_mode,
)
from volery.actors.env_factory import AnyVectorEnv
from volery.actors.info import InfoReader
from volery.actors.interventions import IS_INTERVENTION
from volery.actors.masks import check_masks, with_final_mask
from volery.actors.step_result import (
    InvalidStep,
    PrecisionCheck,
    Problems,
    StepResult,
    empty_result,
    read_flags,
    read_obs_batch,
    read_rewards,
    validate_obs,
)
from volery.actors.tensor_env import TensorEnv
from volery.actors.wrappers import takes_reset_mask
from volery.common.errors import UserError
from volery.common.spec import Array, Columns, Spec


class VectorEnvAdapter:
    """A Gymnasium vector env as `BatchedEnvs`. An invalid value ends the episode of its own sub-environment only."""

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
        self._is_tensor_env = isinstance(env.unwrapped, TensorEnv)
        self._takes_reset_mask = self._mode is AutoresetMode.DISABLED or takes_reset_mask(env)
        self._final_check = FinalObservationCheck(env)
        self._none = np.zeros(self.count, bool)
        self._obs: Columns = {}
        self._boundaries = EpisodeBoundaries(self._none)
        self._resetting = self._none  # in next-step mode, the envs that the next step resets

    def reset(self, seeds: list[int]) -> StepResult:
        return self._reset_all(seeds[0])  # sub-environment i gets seed + i

    def step(self, actions: Array) -> StepResult:
        if not (self._boundaries.is_playing.any() or self._resetting.any()):
            return self._reset_all()
        return check_masks(self._spec, self._step(actions.copy()))

    def close(self) -> None:
        self._env.close()

    def _step(self, actions: Array) -> StepResult:
        observation, reward, terminated, truncated, info = self._env.step(actions)
        obs, obs_problems = read_obs_batch(self._spec, observation, self.count)
        rewards, problems = read_rewards(reward, self.count)
        terminated, terminated_problems = read_flags("terminated", terminated)
        truncated, truncated_problems = read_flags("truncated", truncated)
        if not obs_problems:
            self._precision_check.add(observation)
        ended = terminated | truncated
        result = StepResult(self._none, rewards, terminated, truncated, obs, self._none, obs)
        problems |= terminated_problems | truncated_problems | self._read_info(result, info, ended)

        was_reset, final_problems = self._resetting, obs_problems
        if self._mode is not AutoresetMode.SAME_STEP and ended.any():
            refuse_other_mode(self._mode, info, bool((ended & self._resetting).any()))
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif self._mode is AutoresetMode.SAME_STEP and ended.any():
            was_reset = ended
            final_problems = {env: problem for env, problem in obs_problems.items() if not ended[env]}
            final_problems |= self._read_final_obs(result, info, observation, ended)
        problems |= final_problems
        is_step_valid = self._all_but(problems)
        if self._takes_reset_mask:  # an env whose reset has just failed is reset again in the next step
            to_reset = ~was_reset & (~is_step_valid | (ended & (self._mode is AutoresetMode.DISABLED)))
            if to_reset.any():
                obs_problems = {env: problem for env, problem in obs_problems.items() if not to_reset[env]}
                obs_problems |= self._reset_some(result, to_reset)
                was_reset, self._resetting = was_reset | to_reset, self._resetting & ~to_reset

        result.stepped, result.is_first, result.is_partial, has_failed = self._boundaries.advance(
            ended, was_reset, is_step_valid, self._all_but(obs_problems)
        )
        if problems or obs_problems:
            causes = {env: f"{problem} after a reset" for env, problem in obs_problems.items()} | problems
            result.problems = {env: causes[env] for env in np.flatnonzero(has_failed).tolist()}
            result.obs = _where(self._all_but(obs_problems), result.obs, self._obs)  # the policy gets no NaN
        self._obs = result.obs
        if self._lives_end_episodes:
            result.lost_life = self._lost_life(info) & result.stepped & ~ended
            result.terminated, result.is_first = terminated | result.lost_life, result.is_first | result.lost_life
        return result

    def _all_but(self, problems: Problems) -> Array:
        mask = ~self._none
        mask[list(problems)] = False
        return mask

    def _read_info(self, result: StepResult, info: dict[str, Any], ended: Array) -> Problems:
        if self._mode is AutoresetMode.SAME_STEP and ("final_info" in info or not self._is_tensor_env):
            # Where an episode ended, the rest of the info is the reset's.
            result.info = self._info.read_vector(info, ~ended)
            for key, values in self._info.read_vector(info.get("final_info"), ended).items():
                result.info[key] = np.where(ended, values, result.info.get(key, np.nan))
        else:
            result.info = self._info.read_vector(info, ~self._resetting)
        causes = {key: f"the reward info[{key!r}] is not a finite number" for key in self._info.reward_keys}
        causes[IS_INTERVENTION] = "the executed action in its info is outside the action space"
        return {
            env: causes[key]
            for key in result.info.keys() & causes.keys()
            for env in np.flatnonzero(np.isinf(result.info[key])).tolist()
        }

    def _read_final_obs(self, result: StepResult, info: dict[str, Any], observation: Any, ended: Array) -> Problems:
        """Sets `final_obs` where an episode ended, in same-step mode."""
        timed_out = result.truncated & ~result.terminated
        given = final_observations(info, observation) if self._is_tensor_env else info.get("final_obs")
        if given is None and self._is_tensor_env:  # a terminal step does not bootstrap, so any observation will do
            result.final_obs, result.lacks_final_obs = _where(ended, self._obs, result.obs), timed_out
            return {}
        if given is None:
            raise UserError(
                'the vector env declares SAME_STEP autoreset, but an episode ended without info["final_obs"].\n'
                "Put each ended episode's final observation there, at its env's index. If the next step resets it, "
                f"declare: {how_to_declare(AutoresetMode.NEXT_STEP)}"
            )
        is_one_for_each = isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object)
        final, problems = (
            self._read_each(given, ended) if is_one_for_each else read_obs_batch(self._spec, given, self.count)
        )
        result.final_obs = final = _where(ended, final, result.obs)
        if self._is_tensor_env:  # it may have copied them only after the reset
            result.lacks_final_obs = timed_out & _equal(final, result.obs) & ~_equal(final, self._obs)
        else:
            self._final_check.add(timed_out, self._obs, final, result.obs)
        return {env: problem for env, problem in problems.items() if ended[env]}

    def _read_each(self, observations: Any, envs: Array) -> tuple[Columns, Problems]:
        """Gymnasium gives each final observation as an object of its own."""
        columns, problems = empty_result(self._spec, self.count).obs, {}
        for env in np.flatnonzero(envs).tolist():
            try:
                for name, value in validate_obs(self._spec, with_final_mask(self._spec, observations[env])).items():
                    columns[name][env] = value
            except InvalidStep as problem:
                problems[env] = str(problem)
        return columns, problems

    def _lost_life(self, info: dict[str, Any]) -> Array:
        before, self._lives = self._lives, np.array(info["lives"])
        return self._lives < before

    def _reset_some(self, result: StepResult, envs: Array) -> Problems:
        obs, problems = read_obs_batch(self._spec, self._env.reset(options={"reset_mask": envs.copy()})[0], self.count)
        result.obs = _where(envs, obs, result.obs)
        return {env: problem for env, problem in problems.items() if envs[env]}

    def _reset_all(self, seed: int | None = None) -> StepResult:
        result = empty_result(self._spec, self.count)
        observation, info = self._env.reset(seed=seed)
        if self._lives_end_episodes:
            self._lost_life(info)
        obs, problems = read_obs_batch(self._spec, observation, self.count)
        result.is_first = self._all_but(problems)
        result.problems = {env: f"{problem} after a reset" for env, problem in problems.items()}
        result.obs = self._obs = _where(result.is_first, obs, result.obs)
        self._boundaries, self._resetting = EpisodeBoundaries(result.is_first), self._none
        return check_masks(self._spec, result)


def _where(envs: Array, chosen: Columns, others: Columns) -> Columns:
    return {name: np.where(envs.reshape(-1, *[1] * (x.ndim - 1)), x, others[name]) for name, x in chosen.items()}


def _equal(first: Columns, second: Columns) -> Array:
    leaves = [(x == second[name]).reshape(len(x), -1).all(axis=1) for name, x in first.items()]
    return np.asarray(np.all(leaves, axis=0))
