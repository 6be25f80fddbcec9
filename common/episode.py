"""The score of one episode."""

from collections.abc import Sequence
from typing import NamedTuple

SUCCESS_KEY = "is_success"
EPISODE_LIMIT = 10_000
"""The steps at which an evaluation episode is cut off, if nothing else limits it."""


class Episode(NamedTuple):
    total_reward: float
    length: int
    info: dict[str, tuple[float, float]]
    """The mean and the last value of each number that was read from its steps' info."""


def success_rate(episodes: Sequence[Episode]) -> float | None:
    """An episode that says nothing has failed, as some environments only speak of success. None if none speaks."""
    said = [episode.info[SUCCESS_KEY][1] != 0 for episode in episodes if SUCCESS_KEY in episode.info]
    return sum(said) / len(episodes) if said else None
