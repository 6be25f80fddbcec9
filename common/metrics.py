"""What is measured: metrics, the statistics of an episode, and the progress and bottleneck of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from volery.common.errors import UserError


@dataclass(frozen=True)
class Metric:
    """The definition of a metric: its name, unit and help text, and where it is recorded."""

    name: str
    unit: str
    help: str
    tag: str | None = None
    """The tag in TensorBoard. It is Stable-Baselines3's tag, where that has the same metric."""
    counter: bool = False
    labels: tuple[str, ...] = ()
    recorded: bool = True
    """Whether it is also written to metrics.jsonl, summed over its labels."""
    per_label: bool = False
    """Whether it is recorded separately for each label, as NAME/LABEL, instead of summed."""
    live: bool = False
    """Whether it has a meaning only while the run is running."""


SUCCESS_KEY = "is_success"
DEFAULT_MAX_EPISODE_STEPS = 10_000
"""The steps at which an evaluation episode is cut off, if nothing else limits it."""


def require_episodes(episodes: int | None) -> None:
    if episodes is not None and not 1 <= episodes <= 1_000_000:
        raise UserError(f"--episodes is {episodes:,}, but must be from 1 to 1,000,000.")


class EpisodeStats(NamedTuple):
    """The return, length and info values of one episode."""

    total_reward: float
    length: int
    info: dict[str, tuple[float, float]]
    """The mean and the last value of each number that was read from its steps' info."""


def success_rate(episodes: Sequence[EpisodeStats]) -> float | None:
    """The share of episodes whose last `is_success` was true, or None if no episode has that key.

    An episode without the key counts as a failure, as some environments report only successes.
    """
    successes = [episode.info[SUCCESS_KEY][1] != 0 for episode in episodes if SUCCESS_KEY in episode.info]
    return sum(successes) / len(episodes) if successes else None


ProgressUnit = Literal["steps", "updates"]
"""What a run's --steps counts."""


def position_in(unit: ProgressUnit, env_steps: int, updates: int) -> int:
    """How much of its --steps a run has done."""
    return {"steps": env_steps, "updates": updates}[unit]


BottleneckPart = Literal["actors", "replay", "learner"]


class Bottleneck(NamedTuple):
    """The part that limits a run's speed, and what to do about it."""

    part: BottleneckPart
    advice: str
