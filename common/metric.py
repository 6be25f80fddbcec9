"""A row of the metric table."""

from dataclasses import dataclass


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
    apart: bool = False
    """Kept for each label, as NAME/LABEL, and not summed."""
    live: bool = False
    """It means nothing once the run has ended."""
