"""A vector env's autoreset: its mode, where its episodes begin and end, and its final observations."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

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


class Boundaries(NamedTuple):
    """Masks over the envs, for one step. All but `has_failed` are the fields of `StepResult`."""

    stepped: Any
    is_first: Any
    is_partial: Any
    has_failed: Any


class EpisodeBoundaries:
    """Follows which sub-environments are in an episode. Its masks are arrays or tensors, and it reads none of them.

    Most vector envs cannot reset one sub-environment on request. So one that returns an invalid value is stepped on
    and left out, until it resets itself or its values are valid again.
    """

    def __init__(self, is_playing: Any) -> None:
        self.is_playing = is_playing

    def advance(self, ended: Any, was_reset: Any, is_step_valid: Any, is_obs_valid: Any) -> Boundaries:
        """`is_obs_valid` is about the observation to act on next, which is a reset's where `was_reset`."""
        valid_and_open = is_step_valid & ~ended
        stepped, goes_on = self.is_playing & is_step_valid, self.is_playing & valid_and_open
        is_first = (was_reset | valid_and_open) & is_obs_valid & ~goes_on
        has_failed = (self.is_playing ^ stepped) | (was_reset & ~is_obs_valid)
        self.is_playing = goes_on | is_first
        return Boundaries(stepped, is_first, is_first & ~was_reset, has_failed)


def final_observations(info: dict[str, Any], observation: Any) -> Any:
    """What a tensor env in same-step mode gives as its final observations.

    None if it gives none, or if any part of them is in a tensor that the reset has written into.
    """
    final = next((info[key] for key in _FINAL_OBS_KEYS if info.get(key) is not None), None)
    return None if _addresses(final) & _addresses(observation) else final


def _addresses(tree: Any) -> set[int]:
    if isinstance(tree, tuple | Mapping):
        return {
            address for part in (tree if isinstance(tree, tuple) else tree.values()) for address in _addresses(part)
        }
    return {tree.data_ptr()} if hasattr(tree, "is_cuda") and tree.numel() else set()


def refuse_other_mode(mode: AutoresetMode, info: dict[str, Any], ended_again: bool) -> None:
    """Raises UserError if an env in next-step or disabled mode behaves as in another mode.

    Call it when an episode ends. `ended_again` is whether one ended in a step that should only have reset.
    """
    if any(key in info for key in _FINAL_OBS_KEYS):
        raise UserError(
            f"the vector env declares the autoreset mode {mode.name}, but its info has a final observation, "
            f'as in same-step mode.\nCall that "final_obs", and declare: {how_to_declare(AutoresetMode.SAME_STEP)}'
        )
    if ended_again:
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
