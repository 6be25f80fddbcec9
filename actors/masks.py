"""Putting an environment's action mask into its observation, where replay, policies and exports find it."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from volery.actors.spaces import action_spec
from volery.actors.step_result import StepResult
from volery.common.errors import UserError
from volery.common.spec import MASK_COLUMN, MASK_KEY, Array, Spec, as_array, empty_mask_parts

_MASK_METHOD = "action_masks"
_MASK_FORMAT_HELP = "Give 1 for each action that is allowed, and 0 for the rest."


def with_mask(env: gym.Env[Any, Any], setting: str) -> gym.Env[Any, Any]:
    """Wraps the env to add its action mask to the observation, if it has one. `setting` is `action_mask`."""
    if setting == "info":
        return _ActionMaskWrapper(env, from_info=True)
    if setting == "none" or _observes_mask(env) or not env.has_wrapper_attr(_MASK_METHOD):
        return env
    if not callable(env.get_wrapper_attr(_MASK_METHOD)):
        raise UserError(f"the environment's {_MASK_METHOD} is not a method. Make it one, or give --action-mask none.")
    return _ActionMaskWrapper(env, from_info=False)


def refuse_unseen_mask(env: gym.Env[Any, Any] | VectorEnv[Any, Any, Any], setting: str) -> None:
    """Raises UserError if the policy would never see the env's action mask.

    That can happen to a vector env, which cannot be wrapped, and to an env whose observation pixels.render replaces.
    """
    if isinstance(env, gym.Env):
        if setting == "auto" and _observes_mask(env) and not env.has_wrapper_attr(_MASK_METHOD):
            raise UserError(
                f"pixels.render replaces the observation, and its {MASK_KEY} with it.\n"
                f"Give the mask by a method {_MASK_METHOD}() or in info, or go without it: --action-mask none."
            )
        return
    inner = env.unwrapped
    in_sub_envs = isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and any(
        inner.call("has_wrapper_attr", _MASK_METHOD)
    )
    has_method = in_sub_envs or hasattr(env, _MASK_METHOD) or hasattr(inner, _MASK_METHOD)
    if setting == "info" or (setting == "auto" and has_method and not _observes_mask(env)):
        raise UserError(
            f"a vector env's mask must be in its observation, under {MASK_KEY}.\n"
            "Put it there, return one environment from the factory, or go without it: --action-mask none."
        )


def with_final_mask(spec: Spec, observation: Any) -> Any:
    """A final observation may lack its mask. It then gets one that allows every action."""
    if MASK_COLUMN in spec.observation and isinstance(observation, dict) and _is_absent(observation.get(MASK_KEY)):
        return observation | {MASK_KEY: np.ones(spec.observation[MASK_COLUMN].shape, np.int8)}
    return observation


def check_masks(spec: Spec, result: StepResult) -> StepResult:
    """Raises UserError for a mask that allows no action. At a truncation, which bootstraps, it allows all instead."""
    if MASK_COLUMN not in spec.observation or not spec.action.discrete:
        return result
    ended = result.terminated | result.truncated
    masks = result.obs[MASK_COLUMN]
    in_play = result.is_first | (result.stepped & ~ended)
    if masks.dtype.kind in "if" and masks.min() < 0 and (masks[in_play] < 0).any():
        raise UserError(f"the {MASK_KEY} holds {masks.min()}.\n{_MASK_FORMAT_HELP}")
    if empty_mask_parts(masks, spec.action)[in_play].any():
        raise UserError(
            f"the environment's {MASK_KEY} allows no action, but its episode has not ended.\n"
            "Return terminated when no move is left, or allow one that does nothing, in every part of the action."
        )
    if (cut := result.truncated & ~result.terminated).any():
        final = result.final_obs[MASK_COLUMN]
        final[(empty_mask_parts(final, spec.action) & cut[:, None]).reshape(final.shape)] = 1
    return result


def _is_absent(mask: Any) -> bool:
    return mask is None or not _flatten_mask(mask).size


def _flatten_mask(mask: Any) -> Array:
    """Flattens a mask that is one array, or one array for each part of the action."""
    parts = mask if isinstance(mask, tuple | list) else [mask]
    return np.concatenate([np.zeros(0), *(as_array(part).ravel() for part in parts)])


def _observes_mask(env: object) -> bool:
    space = getattr(env, "observation_space", None)
    return isinstance(space, spaces.Dict) and MASK_KEY in space.spaces


class _ActionMaskWrapper(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], from_info: bool) -> None:
        super().__init__(env)
        if not (action := action_spec(env.action_space)).discrete:
            raise UserError(f"an action mask needs discrete actions, and these are {env.action_space}.")
        self._from_info, self._size = from_info, sum(action.choices)
        inner = env.observation_space
        parts = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"observation": inner}
        self.observation_space = spaces.Dict(parts | {MASK_KEY: spaces.MultiBinary(self._size)})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._add_mask(observation, info, False, False), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._add_mask(observation, info, terminated, truncated), reward, terminated, truncated, info

    def _add_mask(self, observation: Any, info: dict[str, Any], terminated: bool, truncated: bool) -> dict[str, Any]:
        mask = info.get(MASK_KEY) if self._from_info else None if terminated else self._call_mask_method(truncated)
        if _is_absent(mask) and not (terminated or truncated):
            cause = f"action_mask is info, but the environment's info has no {MASK_KEY}, only {list(info)}"
            raise UserError(
                f"{cause if self._from_info and MASK_KEY not in info else f'the {MASK_KEY} is {mask!r}'}.\n"
                "It is needed after each reset, and after each step that does not end the episode."
            )
        flat = np.ones(self._size) if _is_absent(mask) else _flatten_mask(mask)
        if flat.dtype.kind != "f" or not (flat >= 0).all():
            raise UserError(f"the {MASK_KEY} is {mask!r:.100}.\n{_MASK_FORMAT_HELP}")
        parts = observation if isinstance(self.env.observation_space, spaces.Dict) else {"observation": observation}
        return {**parts, MASK_KEY: (flat != 0).astype(np.int8)}

    def _call_mask_method(self, truncated: bool) -> Any:
        """Returns None if the method raises after a truncation, as it may when the game is over."""
        try:
            return self.env.get_wrapper_attr(_MASK_METHOD)()
        except Exception:
            if truncated:
                return None
            raise
