"""The settings of actors, their environments and the evaluator."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from volery.common.chunk import MAX_ENVS
from volery.common.cluster import ResourceConfig
from volery.common.settings import Count, FromJson, PositiveCount, Settings, UnitInterval

MAX_ACTORS = 4096


class ActorsConfig(ResourceConfig):
    count: Annotated[PositiveCount, Field(le=MAX_ACTORS)] = 2
    """Processes that step environments. By default, on Ray, as many as keep the learner busy and have a core, going by
    a short trial of the environment; but 2 where their number changes what is learned, as in rounds."""
    envs: Annotated[PositiveCount, Field(le=MAX_ENVS)] = 1
    """Environments in each actor, which share one batched policy call. By default 8 if the run goes in rounds."""
    max_lag: Count | None = None
    """The most updates by which acting weights trail a one-process run's at the same step; also the ratio's slack.
    By default 256, or two steps' worth for every environment if that is more."""
    free_running: bool = False
    """Never wait for the learner, for environments that cannot pause. Updates may then fall short of the ratio."""


ImageSize = Annotated[PositiveCount, Field(ge=8, le=1024)]


class ImageConfig(Settings):
    """Of one part of the observation."""

    size: ImageSize | None = None
    grey: bool | None = None
    range: tuple[float, float] | None = None
    image: bool | None = None

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("its range must go from the lower number to the higher")
        return self


class PixelsConfig(Settings):
    render: bool = False
    """Observe the environment's rendered frames in place of its own observation."""
    size: ImageSize | None = None
    """Resize images to this many pixels a side. By default 84 for rendered frames and for images larger than 128."""
    smallest_image: ImageSize = 32
    """A grid with a shorter side is read as plain numbers, such as tile codes. By default 8 for spr and drqv2, and if
    a setting of the algorithm is about images."""
    grey: bool = False
    """Turn colour images grey."""
    stack: Annotated[PositiveCount, Field(le=64)] | None = None
    """The latest observations that the policy sees at once. By default 3 with colour images and 4 with grey ones; 1
    without images, or if the environment stacks them itself."""
    action_repeat: Annotated[PositiveCount, Field(le=1000)] = 1
    """Times that each action is applied. Together they are one step, with the sum of their rewards."""
    per_key: Annotated[dict[str, ImageConfig], FromJson] = Field(default_factory=dict)
    """For single parts of the observation, by key: their own size and grey; range, the values that become black and
    white, such as a depth image's near and far; and image, to say whether it is one. A table, or JSON."""


class AtariConfig(Settings):
    sticky_actions: UnitInterval = 0.25
    """The chance, at each frame, that the game keeps the previous action."""
    max_noops: Annotated[Count, Field(le=1000)] = 30
    """A game starts after a random number of idle frames, up to this."""
    fire_on_reset: bool = False
    """Press FIRE at the start of each game that has it."""
    life_ends_episode: bool = True
    """In training, a lost life is a terminal and clears the stack. The game goes on, and is reported whole."""


class EvalConfig(ResourceConfig):
    every: Count = 10_000
    """Env steps between evaluations. One more follows the last update. 0 turns evaluation off."""
    episodes: Annotated[PositiveCount, Field(le=100_000)] = 10
    """Episodes in each evaluation."""
    max_episode_steps: PositiveCount | None = None
    """Where an evaluation episode is cut off. By default the environment's own time limit; without one, 10,000,
    and the score is then marked."""
    epsilon: UnitInterval = 0.0
    """The chance of a random action, which frees a deterministic policy from a loop."""
