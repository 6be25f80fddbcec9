"""Putting an environment's action mask into its observation, where replay, policies and exports find it."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from volery.actors.spaces import action_field
from volery.common.errors import UserError
from volery.common.masks import KEY

_METHOD = "action_masks"


def with_mask(env: gym.Env[Any, Any], source: str) -> gym.Env[Any, Any]:
    """`source` is the setting `action_mask`."""
    space = getattr(env, "observation_space", None)
    has_key = isinstance(space, spaces.Dict) and KEY in space.spaces
    if source == "info" or (source == "auto" and not has_key and env.has_wrapper_attr(_METHOD)):
        return _Masked(env, from_info=source == "info")
    return env


class _Masked(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], from_info: bool) -> None:
        super().__init__(env)
        if not (action := action_field(env.action_space)).discrete:
            raise UserError(f"an action mask needs discrete actions, and these are {env.action_space}.")
        self._from_info, self._size = from_info, sum(action.choices)
        inner = env.observation_space
        parts = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"observation": inner}
        self.observation_space = spaces.Dict(parts | {KEY: spaces.MultiBinary(self._size)})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._joined(observation, info, False), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._joined(observation, info, terminated), reward, terminated, truncated, info

    def _joined(self, observation: Any, info: dict[str, Any], terminated: bool) -> dict[str, Any]:
        if self._from_info and KEY not in info and not terminated:
            raise UserError(f"action_mask is info, but the environment's info has no {KEY}, only {list(info)}.")
        mask = info.get(KEY, np.ones(self._size)) if self._from_info else self.env.get_wrapper_attr(_METHOD)()
        parts = observation if isinstance(self.env.observation_space, spaces.Dict) else {"observation": observation}
        flat = np.hstack(mask) if isinstance(mask, tuple | list) else np.ravel(mask)  # one array for each part, or one
        return {**parts, KEY: (flat != 0).astype(np.int8)}
