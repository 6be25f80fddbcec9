"""Tensor envs: simulators that step many environments at once, and that take and return torch tensors."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

_BATCH_ATTRIBUTES = "num_envs", "single_observation_space", "single_action_space"


class TensorEnv(VectorEnv[Any, Any, Any]):
    """A tensor env as a Gymnasium vector env. It takes arrays too, and returns what the simulator does.

    The simulator is a vector env, or a `gym.Env` with the attributes of one, as in Isaac Lab.
    """

    def __init__(self, env: gym.Env[Any, Any] | VectorEnv[Any, Any, Any], device: Any) -> None:
        self.env, self.device, self.spec = env, device, env.spec
        self.num_envs, self.single_observation_space, self.single_action_space = (
            _attribute(env, name) for name in _BATCH_ATTRIBUTES
        )
        usual_mode = {"autoreset_mode": AutoresetMode.SAME_STEP} if isinstance(env, gym.Env) else {}
        self.metadata = usual_mode | env.metadata
        limit = _attribute(env, "max_episode_length") or _attribute(env, "max_episode_steps")
        self.time_limit = limit if isinstance(limit, int) else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if options is None:  # the simulator's reset may not take them
            return self.env.reset(seed=seed)
        return self.env.reset(seed=seed, options={name: self._as_tensor(value) for name, value in options.items()})

    def step(self, actions: Any) -> Any:
        return self.env.step(self._as_tensor(actions))

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def _as_tensor(self, values: Any) -> Any:
        import torch

        return torch.as_tensor(values, device=self.device)


def as_tensor_env(env: gym.Env[Any, Any] | VectorEnv[Any, Any, Any]) -> TensorEnv | None:
    """Resets a batched env to see whether it returns tensors. Returns None for any other env."""
    is_batched = all(_attribute(env, name) is not None for name in _BATCH_ATTRIBUTES)
    if not is_batched or isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        return None
    leaf: Any = env.reset()
    while isinstance(leaf, tuple | Mapping):
        leaf = next(iter(leaf if isinstance(leaf, tuple) else leaf.values()), None)
    return TensorEnv(env, leaf.device) if hasattr(leaf, "is_cuda") else None


def _attribute(env: Any, name: str) -> Any:
    """Wrappers do not pass attributes on."""
    while (value := getattr(env, name, None)) is None and isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        env = env.env
    return value
