"""The settings of actors and of the evaluator."""

from typing import Annotated

from pydantic import Field

from volery.common.chunk import MAX_ENVS
from volery.common.settings import Count, PositiveCount, Settings

MAX_ACTORS = 4096


class ActorsConfig(Settings):
    count: Annotated[PositiveCount, Field(le=MAX_ACTORS)] = 2
    """Processes that step environments."""
    envs: Annotated[PositiveCount, Field(le=MAX_ENVS)] = 1
    """Environments in each actor, which share one batched policy call."""
    max_lag: Count | None = None
    """The most updates by which acting weights trail a one-process run's at the same step; also the ratio's slack.
    By default 256, or two steps' worth for every environment if that is more."""
    free_running: bool = False
    """Never wait for the learner, for environments that cannot pause. Updates may then fall short of the ratio."""


class EvalConfig(Settings):
    every: Count = 10_000
    """Env steps between evaluations. One more follows the last update. 0 turns evaluation off."""
    episodes: Annotated[PositiveCount, Field(le=100_000)] = 10
    """Episodes in each evaluation."""
    max_episode_steps: PositiveCount | None = None
    """Where an evaluation episode is cut off. By default the environment's own time limit, or else 10,000."""
