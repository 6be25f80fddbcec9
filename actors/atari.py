"""Atari games, through ALE's own vector env."""

from typing import Any

from gymnasium.vector import VectorEnv

from volery.actors.config import AtariConfig, PixelsConfig
from volery.actors.spaces import DEFAULT_SIZE

FRAMES_PER_GAME = 108_000
"""ALE's limit: half an hour of play."""


def make_atari(
    game: str, pixels: PixelsConfig, atari: AtariConfig, num_envs: int, **kwargs: Any
) -> VectorEnv[Any, Any, Any]:
    """ALE repeats actions, takes the brighter of the last two frames, and resizes. The rest is left to Volery."""
    from ale_py.vector_env import AtariVectorEnv

    fixed = {
        "stack_num": 1,  # frames are stored one by one
        "reward_clipping": False,  # nothing would tell the raw score
        "episodic_life": False,  # it restarts the whole game
        "life_loss_info": False,  # it reports an end that no reset follows
        "autoreset_mode": "NextStep",
    }
    return AtariVectorEnv(
        game,
        num_envs,
        num_threads=1,
        img_height=pixels.size or DEFAULT_SIZE,
        img_width=pixels.size or DEFAULT_SIZE,
        grayscale=pixels.grey,
        frameskip=pixels.action_repeat,
        maxpool=pixels.action_repeat > 1,
        repeat_action_probability=atari.sticky_actions,
        noop_max=atari.max_noops,
        use_fire_reset=atari.fire_on_reset,
        **fixed,  # type: ignore[arg-type]
        **kwargs,
    )
