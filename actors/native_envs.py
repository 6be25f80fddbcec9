"""The vector envs of ALE, for Atari games, and of EnvPool, for ids such as `envpool:CartPole-v1`."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv

from volery.actors.config import AtariConfig, PixelsConfig
from volery.actors.images import DEFAULT_SIZE
from volery.common.errors import UserError, did_you_mean
from volery.common.spec import Array

ENVPOOL_PREFIX = "envpool:"
FRAMES_PER_GAME = 108_000
"""ALE's limit: half an hour of play."""

_FIXED_ALE_ARGUMENTS = {
    "stack_num": 1,  # frames are stored one by one
    "reward_clipping": False,  # the raw score would be lost
    "episodic_life": False,  # it restarts the whole game
    "life_loss_info": False,  # it reports an end that no reset follows
    "autoreset_mode": "NextStep",
    "num_threads": 1,
}


def atari_factory(
    env_id: str, pixels: PixelsConfig, atari: AtariConfig, env_kwargs: Collection[str]
) -> Callable[..., VectorEnv[Any, Any, Any]]:
    """Returns a function that makes ALE's vector env, which repeats actions, max-pools two frames and resizes."""
    from ale_py.vector_env import AtariVectorEnv

    game = gym.registry[env_id].kwargs.get("game", "pong")
    if not env_id.startswith("ALE/"):
        same_game = (s.id for s in gym.registry.values() if s.namespace == "ALE" and s.kwargs.get("game") == game)
        raise UserError(
            f"{env_id} has frame skips and sticky actions of its own, which Volery takes from its settings.\n"
            f"Use {next(same_game, 'an ALE/ id')}, with --pixels.action-repeat and --atari.sticky-actions."
        )
    arguments = ale_arguments(pixels, atari)
    if conflicts := sorted(arguments.keys() & env_kwargs):
        raise UserError(
            f"env_kwargs cannot set {conflicts[0]}, which follows from the --atari.* and --pixels.* settings."
        )
    # It writes its autoreset mode into `metadata`, which it would share with every vector env that declares none.
    return partial(type("AtariVectorEnv", (AtariVectorEnv,), {"metadata": {}}), game, **arguments)


def ale_arguments(pixels: PixelsConfig, atari: AtariConfig) -> dict[str, Any]:
    return _FIXED_ALE_ARGUMENTS | {
        "img_height": pixels.size or DEFAULT_SIZE,
        "img_width": pixels.size or DEFAULT_SIZE,
        "grayscale": pixels.grey,
        "frameskip": pixels.action_repeat,
        "maxpool": pixels.action_repeat > 1,
        "repeat_action_probability": atari.sticky_actions,
        "noop_max": atari.max_noops,
        "use_fire_reset": atari.fire_on_reset,
    }


class EnvPoolVectorEnv(VectorEnv[Any, Any, Any]):
    """An EnvPool pool as a Gymnasium vector env.

    A pool takes its seed when it is made and ignores the seed of a reset, so a seeded reset makes a new pool.
    """

    def __init__(self, task: str, num_envs: int, **kwargs: Any) -> None:
        import envpool

        if task not in (known := envpool.list_all_envs()):
            raise UserError(f"EnvPool has no environment {task}.{did_you_mean(task, known)}")
        settings = envpool.make_spec(task).config._asdict()
        if unknown := [key for key in kwargs if key not in settings or key in ("seed", "batch_size")]:
            raise UserError(
                f"env_kwargs cannot set {unknown[0]} for {ENVPOOL_PREFIX}{task}.{did_you_mean(unknown[0], settings)}"
            )
        one_frame = {"stack_num": 1} if "stack_num" in settings else {}  # for Atari: replay stores frames one by one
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
