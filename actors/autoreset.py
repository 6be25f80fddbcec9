"""Checks of a vector env's autoreset mode, and of the final observations that it returns."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from volery.common.errors import UserError
from volery.common.spec import Array, Columns

_MAX_SUSPECT_ENDS = 5
_FINAL_OBS_KEYS = "final_obs", "final_observation", "terminal_observation"


def how_to_declare(mode: AutoresetMode) -> str:
    return f'metadata = {{"autoreset_mode": gymnasium.vector.AutoresetMode.{mode.name}}}'


def declared_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    if isinstance(inner := env.unwrapped, SyncVectorEnv | AsyncVectorEnv) and env.metadata is inner.metadata:
        return inner.autoreset_mode  # its real mode, even if its metadata has been changed
    try:
        return AutoresetMode(env.metadata["autoreset_mode"])
    except (KeyError, ValueError):
        raise UserError(
            "the vector env does not declare its autoreset mode, and a wrong guess would join two episodes.\n"
            "If the step after an episode's end only resets that sub-environment, add this line to its class:\n"
            f"    {how_to_declare(AutoresetMode.NEXT_STEP)}\n"
            'Use SAME_STEP if the last step resets it and puts the final observation in info["final_obs"];\n'
            'or DISABLED if it waits for reset(options={"reset_mask": ...}).'
        ) from None


def refuse_other_mode(mode: AutoresetMode, info: dict[str, Any], ended_again: Array) -> None:
    """Raises UserError if an env in next-step or disabled mode behaves as in another mode.

    Call it when an episode ends. `ended_again` marks the episodes that ended in a step that should only have reset.
    """
    if any(key in info for key in _FINAL_OBS_KEYS):
        raise UserError(
            f"the vector env declares the autoreset mode {mode.name}, but its info has a final observation, "
            f'as in same-step mode.\nCall that "final_obs", and declare: {how_to_declare(AutoresetMode.SAME_STEP)}'
        )
    if ended_again.any():
        raise UserError(
            f"the vector env declares the autoreset mode {mode.name}, but the step after an episode's end, which is "
            "only to reset it, ends an episode.\nReset the sub-environment in that step, or declare its real mode, "
            f"such as: {how_to_declare(AutoresetMode.DISABLED)}"
        )


def copy_final_observations(env: VectorEnv[Any, Any, Any]) -> None:
    """SyncVectorEnv keeps a final observation by reference, and the reset may overwrite it. So copy it first."""
    if isinstance(inner := env.unwrapped, SyncVectorEnv) and inner.autoreset_mode is AutoresetMode.SAME_STEP:
        inner.envs = [_CopyFinalObservation(sub_env) for sub_env in inner.envs]


class _CopyFinalObservation(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return (
            copy.deepcopy(observation) if terminated or truncated else observation,
            reward,
            terminated,
            truncated,
            info,
        )


class FinalObservationCheck:
    """Detects a vector env in same-step mode whose reset overwrites the final observation.

    Only a SyncVectorEnv can be made to copy it in time. An episode may end where the next begins by chance, so this
    raises only if that is true of each of the first few truncated episodes.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._has_passed = isinstance(env.unwrapped, SyncVectorEnv)
        self._suspect_ends = 0

    def add(self, truncated: Array, before: Columns, final: Columns, after_reset: Columns) -> None:
        for env in () if self._has_passed else np.flatnonzero(truncated):
            is_unchanged, is_reset_obs = (
                all(np.array_equal(final[name][env], other[name][env]) for name in final)
                for other in (before, after_reset)
            )
            self._has_passed |= not is_reset_obs
            self._suspect_ends += not is_unchanged
        if self._suspect_ends >= _MAX_SUSPECT_ENDS and not self._has_passed:
            raise UserError(
                'the vector env\'s info["final_obs"] is always the first observation of the next episode.\n'
                "Its reset writes into the same array. Return a copy of each observation, or use next-step autoreset."
            )
