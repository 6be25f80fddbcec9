"""What a report reads from a run folder. Nothing that its config names is imported."""

import bisect
import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import JsonValue

from volery.common.errors import UserError
from volery.common.secrets import REDACTED, is_ambiguous, redact_text, redacted, register_secrets
from volery.common.spec import Array
from volery.common.storage import Readable
from volery.config.keys import FlatSettings, flatten, read_toml
from volery.runs.folder import RunFolder
from volery.runs.status import read_status
from volery.tools.report.history import RunHistory, SupervisorLog
from volery.tools.report.values import UNSET, SettingValue

Row = dict[str, Any]

_OF_AN_EVALUATION = frozenset({"eval_return", "eval_env_steps", "eval_episodes", "eval_bad_episodes"})
_ROUNDING_SECONDS, _WARNING_SECONDS = 0.001, 10.0
_NUMBERS: dict[str, int] = {}


@dataclass(frozen=True, eq=False)
class RunRecord:
    name: str
    settings: FlatSettings
    state: str
    rows: list[Row]
    """Of metrics.jsonl, each with the `seconds` for which the run had been live."""
    history: RunHistory = field(default_factory=RunHistory)
    pictures: frozenset[str] = frozenset()
    """The parts of the observation that are images."""
    bad_steps: int = 0
    has_unplaced_warning: bool = False
    """Its log warns of a bad number in an evaluation, and which one cannot be told."""

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> Self:
        settings, status = _settings(folder), read_status(folder)
        starts, rows = list(_lines(folder.starts)), list(_lines(folder.metrics))
        log = SupervisorLog.read(folder.log("supervisor"))
        warnings = log.bad_evaluations(starts[-1]["time"] if starts else 0, rows[-1]["time"]) if rows else []
        unplaced = _strike_bad_evaluations(rows, warnings)

        def position_at(time: float) -> int | None:
            axis = {"steps": "env_steps", "updates": "updates"}[status.unit]
            return next((int(row.get(axis, 0)) for row in reversed(rows) if row["time"] < time), None)

        return cls(
            redact_text(name),
            settings,
            status.state,
            _timed_rows(rows, sorted(start["time"] for start in starts)),
            RunHistory.of(starts, log, position_at),
            _pictures(folder),
            int(max([status.bad_steps, *(row.get("bad_steps") or 0 for row in rows)])),
            has_unplaced_warning=unplaced > 0,
        )

    @property
    def env(self) -> str:
        return str(self.settings["env"])

    @property
    def algorithm(self) -> str:
        return str(self.settings["algorithm"])

    @property
    def seed(self) -> int:
        return int(self.settings["seed"])

    @cached_property
    def values(self) -> dict[str, SettingValue]:
        return {key: SettingValue.of(plain) for key, plain in self.settings.items()}

    def value(self, key: str) -> SettingValue:
        return self.values.get(key, UNSET)

    @cached_property
    def closing(self) -> Row:
        """The row of the evaluation that follows the last update, or nothing. No earlier one stands in for it."""
        if self.state != "finished" or not self.settings.get("eval.every"):
            return {}
        return next((row for row in reversed(self.rows) if _is_evaluation(row)), {})

    @property
    def final_score(self) -> float | None:
        return float(self.closing["eval_return"]) if "eval_return" in self.closing else None

    def curve(self, axis: str, metric: str) -> tuple[Array, Array]:
        """An evaluation stands at the step whose weights it played, though it was written later."""
        own = f"{metric.partition('_')[0]}_{axis}"
        pairs = [(row.get(own, row[axis]), row[metric]) for row in self.rows if metric in row]
        points = np.array(pairs, float).reshape(-1, 2)
        return points[:, 0], points[:, 1]

    def last(self, key: str) -> float:
        return float(self.rows[-1].get(key, 0)) if self.rows else 0.0


def _settings(folder: RunFolder) -> FlatSettings:
    settings = flatten(read_toml(folder.config), str(folder.config))
    if missing := {"algorithm", "env", "seed"} - settings.keys():
        raise UserError(f"{folder.config} has no {min(missing)}, so it is not a run's own config.")
    if not isinstance(settings["seed"], int):
        raise UserError(f"{folder.config} has a seed that is no whole number.")
    for key in "env_kwargs", "wrappers":  # stored as JSON text
        with contextlib.suppress(KeyError, TypeError, ValueError):
            settings[key] = json.loads(settings[key])
    register_secrets(settings)
    return {key: redacted(value, key, _mask) for key, value in settings.items()}


def _mask(name: str, value: JsonValue) -> str:
    """A new password leaves the task the same. Another `door_key` may not, so such values are told apart."""
    if not is_ambiguous(name):
        return REDACTED
    return f"{REDACTED} #{_NUMBERS.setdefault(json.dumps(value, sort_keys=True, default=str), len(_NUMBERS) + 1)}"


def _pictures(folder: RunFolder) -> frozenset[str]:
    try:
        parts = json.loads(folder.manifest.read_bytes())["spec"]["observation"]
        return frozenset(name for name, part in parts.items() if part.get("picture"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # the scores can be reported without it
        return frozenset()


def _is_evaluation(row: Row) -> bool:
    return not _OF_AN_EVALUATION.isdisjoint(row)


def _strike_bad_evaluations(rows: Sequence[Row], warnings: Sequence[tuple[float, int]]) -> int:
    """Take the return from each evaluation that met a bad number. Gives the warnings that belong to no known row.

    A row without `eval_episodes` does not say so itself, but the log's warning comes just before it is written.
    """
    evaluations = [row for row in rows if _is_evaluation(row)]
    times, unplaced = [row["time"] for row in evaluations], 0
    for time, episodes in warnings if evaluations else ():
        row = evaluations[min(bisect.bisect_left(times, time - _ROUNDING_SECONDS), len(times) - 1)]
        if abs(row["time"] - time) > _WARNING_SECONDS:
            unplaced += 1
        elif "eval_episodes" not in row:
            row["eval_bad_episodes"] = episodes
    for row in evaluations:
        if row.get("eval_bad_episodes") or not _is_number(row.get("eval_return")):
            row.pop("eval_return", None)
            row.setdefault("eval_bad_episodes", 0)  # it must still be known for an evaluation
    return unplaced


def _timed_rows(recorded: Sequence[Row], starts: Sequence[float]) -> list[Row]:
    """The time between a stop and a resume is not counted. Rows whose steps were lost, and taken again, are dropped."""
    rows: list[Row] = []
    seconds, previous = 0.0, 0.0
    for row in recorded:
        started = starts[at - 1] if (at := bisect.bisect_right(starts, row["time"])) else previous or row["time"]
        seconds, previous = seconds + max(0.0, row["time"] - max(previous, started)), row["time"]
        while rows and rows[-1]["env_steps"] > row.get("env_steps", 0):
            rows.pop()
        rows.append({"env_steps": 0} | row | {"seconds": seconds})
    return rows


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _lines(path: Readable) -> Iterator[Row]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # a kill cut it short
                if isinstance(row := json.loads(line), dict) and _is_number(row.get("time")):
                    yield row
