"""EnvPool's environments, named `envpool:ID`, as Gymnasium vector envs."""

from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from volery.common.errors import UserError, nearest
from volery.common.spec import Array

PREFIX = "envpool:"


class Pool(VectorEnv[Any, Any, Any]):
    """A pool takes its seed when it is made and ignores that of a reset, so a seeded reset makes a new one."""

    def __init__(self, task: str, num_envs: int, **kwargs: Any) -> None:
        import envpool

        if task not in (known := envpool.list_all_envs()):
            raise UserError(f"EnvPool has no environment {task}.{nearest(task, known)}")
        settings = envpool.make_spec(task).config._asdict()
        if unknown := [key for key in kwargs if key not in settings or key in ("seed", "batch_size")]:
            raise UserError(f"env_kwargs cannot set {unknown[0]} for {PREFIX}{task}.{nearest(unknown[0], settings)}")
        one_frame = {"stack_num": 1} if "stack_num" in settings else {}  # Atari's, which replay stores one by one
        self.task, self._kwargs = task, {"num_threads": 1} | one_frame | kwargs
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._pool = self._make(0)
        self.single_observation_space = self._pool.spec.gymnasium_observation_space
        self.single_action_space = self._pool.spec.gymnasium_action_space
        self.time_limit: int = self._pool.spec.config.max_episode_steps

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._pool = self._make(seed)
        return self._pool.reset()

    def step(self, actions: Array) -> Any:
        return self._pool.step(actions)

    def _make(self, seed: int) -> Any:
        import envpool

        return envpool.make_gymnasium(self.task, num_envs=self.num_envs, seed=seed % 2**31, **self._kwargs)
