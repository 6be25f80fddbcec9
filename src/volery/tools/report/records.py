"""What a report reads from a run folder. Nothing that its config names is imported."""

import bisect
import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from volery.common.errors import UserError
from volery.common.spec import Array
from volery.config.keys import Flat, flatten, read_toml
from volery.runs.folder import RunFolder
from volery.runs.status import read_status

Row = dict[str, Any]


@dataclass(frozen=True)
class Run:
    name: str
    settings: Flat
    state: str
    rows: list[Row]
    """Of metrics.jsonl, each with the `seconds` for which the run had been live."""

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> Self:
        settings = flatten(read_toml(folder.config), str(folder.config))
        if missing := {"algorithm", "env", "seed"} - settings.keys():
            raise UserError(f"{folder.config} has no {min(missing)}, so it is not a run's own config.")
        return cls(name, settings, read_status(folder).state, _timed_rows(folder))

    @property
    def env(self) -> str:
        return str(self.settings["env"])

    @property
    def seed(self) -> int:
        return int(self.settings["seed"])

    @property
    def final_score(self) -> float | None:
        """The evaluation that follows the last update. No earlier one stands in for it."""
        scores = [row for row in self.rows if "eval_return" in row]
        is_final = self.state == "finished" and self.settings.get("eval.every") and scores
        return float(scores[-1]["eval_return"]) if is_final else None

    def curve(self, axis: str, metric: str) -> tuple[Array, Array]:
        """An evaluation stands at the step whose weights it played, though it was written later."""
        own = f"{metric.partition('_')[0]}_{axis}"
        pairs = [(row.get(own, row[axis]), row[metric]) for row in self.rows if metric in row]
        points = np.array(pairs, float).reshape(-1, 2)
        return points[:, 0], points[:, 1]

    def last(self, key: str) -> float:
        return float(self.rows[-1].get(key, 0)) if self.rows else 0.0


def _timed_rows(folder: RunFolder) -> list[Row]:
    """The time between a stop and a resume is not counted. Rows whose steps were lost, and taken again, are dropped."""
    starts = sorted(row["time"] for row in _lines(folder.starts))
    rows: list[Row] = []
    seconds, previous = 0.0, 0.0
    for row in _lines(folder.metrics):
        started = starts[at - 1] if (at := bisect.bisect_right(starts, row["time"])) else previous or row["time"]
        seconds, previous = seconds + max(0.0, row["time"] - max(previous, started)), row["time"]
        while rows and rows[-1]["env_steps"] > row.get("env_steps", 0):
            rows.pop()
        rows.append({"env_steps": 0} | row | {"seconds": seconds})
    return rows


def _lines(path: Path) -> Iterator[Row]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # a kill cut it short
                if isinstance(row := json.loads(line), dict) and "time" in row:
                    yield row
