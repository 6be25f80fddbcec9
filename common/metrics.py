"""What is measured: metrics, the statistics of an episode, and the progress and bottleneck of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    help: str
    tag: str | None = None
    """Its name in TensorBoard: Stable-Baselines3's, where that has one."""
    counter: bool = False
    labels: tuple[str, ...] = ()
    recorded: bool = True
    """Also kept in metrics.jsonl, summed over its labels."""
    per_label: bool = False
    """Kept for each label, as NAME/LABEL, and not summed."""
    live: bool = False
    """It means nothing once the run has ended."""


SUCCESS_KEY = "is_success"
DEFAULT_MAX_EPISODE_STEPS = 10_000
"""The steps at which an evaluation episode is cut off, if nothing else limits it."""


class EpisodeStats(NamedTuple):
    total_reward: float
    length: int
    info: dict[str, tuple[float, float]]
    """The mean and the last value of each number that was read from its steps' info."""


def success_rate(episodes: Sequence[EpisodeStats]) -> float | None:
    """An episode that says nothing has failed, as some environments only speak of success. None if none speaks."""
    said = [episode.info[SUCCESS_KEY][1] != 0 for episode in episodes if SUCCESS_KEY in episode.info]
    return sum(said) / len(episodes) if said else None


ProgressUnit = Literal["steps", "updates"]
"""What a run's --steps counts."""


def position_in(unit: ProgressUnit, env_steps: int, updates: int) -> int:
    """How much of its --steps a run has done."""
    return {"steps": env_steps, "updates": updates}[unit]


BottleneckPart = Literal["actors", "replay", "learner"]


class Bottleneck(NamedTuple):
    part: BottleneckPart
    advice: str
