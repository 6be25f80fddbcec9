"""How a vector env says that it resets its members, and keeping their final observations true."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from volery.common.errors import UserError
from volery.common.spec import Array, Columns

_SUSPECT_ENDS = 5
_FINAL_KEYS = "final_obs", "final_observation", "terminal_observation"


def how_to_declare(mode: AutoresetMode) -> str:
    return f'metadata = {{"autoreset_mode": gymnasium.vector.AutoresetMode.{mode.name}}}'


def declared_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    if isinstance(inner := env.unwrapped, SyncVectorEnv | AsyncVectorEnv) and env.metadata is inner.metadata:
        return inner.autoreset_mode  # which is what it does, whatever has been written into its metadata
    try:
        return AutoresetMode(env.metadata["autoreset_mode"])
    except (KeyError, ValueError):
        raise UserError(
            "the vector env does not declare its autoreset mode, and a wrong guess would join two episodes.\n"
            "If the step after an episode's end only resets that member, add this line to its class:\n"
            f"    {how_to_declare(AutoresetMode.NEXT_STEP)}\n"
            'Write SAME_STEP if the last step resets it, and has its last observation in info["final_obs"];\n'
            'or DISABLED if it waits for reset(options={"reset_mask": ...}).'
        ) from None


def refuse_other_mode(mode: AutoresetMode, info: dict[str, Any], ended_again: Array) -> None:
    """At an episode's end in next-step or disabled mode. `ended_again` marks ends in steps that were only to reset."""
    if any(key in info for key in _FINAL_KEYS):
        raise UserError(
            f"the vector env declares the autoreset mode {mode.name}, but its info has a final observation, "
            f'as in same-step mode.\nCall that "final_obs", and declare: {how_to_declare(AutoresetMode.SAME_STEP)}'
        )
    if ended_again.any():
        raise UserError(
            f"the vector env declares the autoreset mode {mode.name}, but the step after an episode's end, which is "
            "only to reset it, ends an episode.\nReset that member there, or declare the mode that it has, such as: "
            f"{how_to_declare(AutoresetMode.DISABLED)}"
        )


def copy_final_observations(env: VectorEnv[Any, Any, Any]) -> None:
    """SyncVectorEnv keeps a member's last observation by reference, and its reset may write into the same array."""
    if isinstance(inner := env.unwrapped, SyncVectorEnv) and inner.autoreset_mode is AutoresetMode.SAME_STEP:
        inner.envs = [_CopyingAtTheEnd(member) for member in inner.envs]


class _CopyingAtTheEnd(gym.Wrapper[Any, Any, Any, Any]):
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
    """For other envs in same-step mode, where a copy would come too late.

    An episode may end where the next begins by chance, but not each of the first few that meet a time limit.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._is_cleared = isinstance(env.unwrapped, SyncVectorEnv)
        self._suspects = 0

    def add(self, truncated: Array, before: Columns, final: Columns, after_reset: Columns) -> None:
        for env in () if self._is_cleared else np.flatnonzero(truncated):
            is_unmoved, is_reset_obs = (
                all(np.array_equal(final[name][env], other[name][env]) for name in final)
                for other in (before, after_reset)
            )
            self._is_cleared |= not is_reset_obs
            self._suspects += not is_unmoved
        if self._suspects >= _SUSPECT_ENDS and not self._is_cleared:
            raise UserError(
                'the vector env\'s info["final_obs"] is always the first observation of the next episode.\n'
                "Its reset writes into the same array. Return a copy of each observation, or use next-step autoreset."
            )
