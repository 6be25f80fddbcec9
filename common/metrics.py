"""What is measured: the definition of a metric, and the statistics of an episode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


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
