"""What a measure gives."""

import statistics
from dataclasses import dataclass, field


@dataclass
class Comparison:
    title: str
    unit: str
    lower_is_better: bool = False
    values: dict[str, list[float]] = field(default_factory=dict)
    """Each contender's rounds. The first contender is the one that the others are compared with."""
    note: str = ""

    def add(self, name: str, value: float) -> None:
        print(f"{self.title}: {name}: {value:,.1f} {self.unit}", flush=True)
        self.values.setdefault(name, []).append(value)

    def advantage_over(self, name: str) -> float:
        ours, theirs = (statistics.median(self.values[each]) for each in (next(iter(self.values)), name))
        return theirs / ours if self.lower_is_better else ours / theirs
