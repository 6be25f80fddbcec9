"""Atari games, through ALE's own vector env."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from volery.actors.config import AtariConfig, PixelsConfig
from volery.actors.images import DEFAULT_SIZE
from volery.common.errors import UserError

FRAMES_PER_GAME = 108_000
"""ALE's limit: half an hour of play."""


_LEFT_TO_VOLERY = {
    "stack_num": 1,  # frames are stored one by one
    "reward_clipping": False,  # nothing would tell the raw score
    "episodic_life": False,  # it restarts the whole game
    "life_loss_info": False,  # it reports an end that no reset follows
    "autoreset_mode": "NextStep",
    "num_threads": 1,
}


def atari_factory(
    env_id: str, pixels: PixelsConfig, atari: AtariConfig, given: Collection[str]
) -> Callable[..., VectorEnv[Any, Any, Any]]:
    """ALE repeats actions, takes the brighter of the last two frames, and resizes. `given` are the user's arguments."""
    from ale_py.vector_env import AtariVectorEnv

    game = gym.registry[env_id].kwargs.get("game", "pong")
    if not env_id.startswith("ALE/"):
        raise UserError(
            f"{env_id} has frame skips and sticky actions of its own, which Volery takes from its settings.\n"
            f"Use ALE/{game.title().replace('_', '')}-v5, with --pixels.action-repeat and --atari.sticky-actions."
        )
    arguments = ale_arguments(pixels, atari)
    if taken := sorted(arguments.keys() & given):
        raise UserError(f"env_kwargs cannot set {taken[0]}, which follows from the --atari.* and --pixels.* settings.")
    # It writes its autoreset mode into `metadata`, which it would share with every vector env that declares none.
    return partial(type("AtariVectorEnv", (AtariVectorEnv,), {"metadata": {}}), game, **arguments)


def ale_arguments(pixels: PixelsConfig, atari: AtariConfig) -> dict[str, Any]:
    return _LEFT_TO_VOLERY | {
        "img_height": pixels.size or DEFAULT_SIZE,
        "img_width": pixels.size or DEFAULT_SIZE,
        "grayscale": pixels.grey,
        "frameskip": pixels.action_repeat,
        "maxpool": pixels.action_repeat > 1,
        "repeat_action_probability": atari.sticky_actions,
        "noop_max": atari.max_noops,
        "use_fire_reset": atari.fire_on_reset,
    }
