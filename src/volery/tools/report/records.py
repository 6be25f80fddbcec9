"""What a report reads from a run folder. Nothing that its config names is imported."""

import bisect
import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import JsonValue

from volery.common.errors import UserError
from volery.common.locations import Location
from volery.common.python_objects import UNNAMED
from volery.common.secrets import REDACTED, is_ambiguous, redact_text, redacted, register_secrets
from volery.common.spec import Array
from volery.config.keys import FlatSettings, flatten, read_toml
from volery.runs.downloaded import WithParts
from volery.runs.folder import RunFolder
from volery.runs.history import Row, is_number, read_rows
from volery.runs.status import read_status
from volery.tools.report.history import RunHistory, SupervisorLog
from volery.tools.report.values import UNSET, SettingValue

_EVALUATION_KEYS = frozenset({"eval_return", "eval_env_steps", "eval_episodes", "eval_bad_episodes"})
_EVALUATION_AXES = {"env_steps": "eval_env_steps", "updates": "eval_updates"}
_ROUNDING_SECONDS, _WARNING_SECONDS = 0.001, 10.0
_SECRET_NUMBERS: dict[str, int] = {}


@dataclass(frozen=True, eq=False)
class ReportedRun:
    """One run's settings, metrics and history, as a report needs them."""

    name: str
    settings: FlatSettings
    state: str
    rows: list[Row]
    """The rows of metrics.jsonl, each with the `seconds` for which the run had been live."""
    history: RunHistory = field(default_factory=RunHistory)
    image_keys: frozenset[str] = frozenset()
    """The parts of the observation that are images."""
    bad_steps: int = 0
    has_unmatched_warning: bool = False
    """Whether the log warns of an invalid value in an evaluation that cannot be matched to a row."""
    path: Location = Path()
    new_evaluation: Row | None = None
    """The report's own evaluation of the final policy, which replaces the run's."""

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> Self:
        if (status := read_status(folder)).kind != "policy":
            raise UserError(f"it trains a {status.kind}, which has no return.")
        settings = _settings(folder)
        starts, rows = list(read_rows(WithParts(folder.starts))), list(read_rows(WithParts(folder.metrics)))
        if settings["env"] == f"{UNNAMED}env" and starts and starts[-1].get("env_id"):
            settings["env"] = f"{starts[-1]['env_id']} (made in Python)"
        elif settings.get("spaces"):
            settings["env"] = status.env
        log = SupervisorLog.read(WithParts(folder.log("supervisor")))
        warnings = log.bad_evaluations(starts[-1]["time"] if starts else 0, rows[-1]["time"]) if rows else []
        unmatched = _drop_invalid_scores(rows, warnings)

        def position_at(time: float) -> int | None:
            axis = {"steps": "env_steps", "updates": "updates"}[status.unit]
            return next((int(row.get(axis, 0)) for row in reversed(rows) if row["time"] < time), None)

        return cls(
            redact_text(name),
            settings,
            status.state,
            _timed_rows(rows, sorted(start["time"] for start in starts)),
            RunHistory.of(starts, log, position_at),
            _image_keys(folder),
            int(max([status.bad_steps, *(row.get("bad_steps") or 0 for row in rows)])),
            has_unmatched_warning=unmatched > 0,
            path=folder.path,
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
        return {key: SettingValue.of(value) for key, value in self.settings.items()}

    def value(self, key: str) -> SettingValue:
        return self.values.get(key, UNSET)

    @cached_property
    def final_evaluation(self) -> Row:
        """The row of the evaluation after the last update. Empty if there is none: no earlier one replaces it."""
        if self.new_evaluation is not None:
            return self.new_evaluation
        if self.state != "finished" or not self.settings.get("eval.every"):
            return {}
        return next((row for row in reversed(self.rows) if _is_evaluation(row)), {})

    @property
    def final_score(self) -> float | None:
        return float(self.final_evaluation["eval_return"]) if "eval_return" in self.final_evaluation else None

    def curve(self, axis: str, metric: str) -> tuple[Array, Array]:
        """Returns x and y values. An evaluation is placed at the step of its weights, though it was written later."""
        key = _EVALUATION_AXES.get(axis, axis) if metric == "eval_return" else axis
        pairs = [(row.get(key, row.get(axis, 0)), row[metric]) for row in self.rows if metric in row]
        points = np.array(pairs, float).reshape(-1, 2)
        return points[:, 0], points[:, 1]

    def last(self, key: str) -> float:
        return float(self.rows[-1].get(key, 0)) if self.rows else 0.0


def _settings(folder: RunFolder) -> FlatSettings:
    settings = flatten(read_toml(folder.config), str(folder.config))
    if missing := {"algorithm", "env", "seed"} - settings.keys():
        raise UserError(f"{folder.config} has no {min(missing)}, so it is not a run's own config.")
    if not isinstance(settings["seed"], int):
        raise UserError(f"{folder.config} has a seed that is not a whole number.")
    for key in "env_kwargs", "eval.env_kwargs", "wrappers":  # stored as JSON text
        with contextlib.suppress(KeyError, TypeError, ValueError):
            settings[key] = json.loads(settings[key])
    register_secrets(settings)
    return {key: redacted(value, key, _mask) for key, value in settings.items()}


def _mask(name: str, value: JsonValue) -> str:
    """Redacts a secret. A name such as `door_key` may be part of the task, so its values are numbered to tell them
    apart.
    """
    if not is_ambiguous(name):
        return REDACTED
    number = _SECRET_NUMBERS.setdefault(json.dumps(value, sort_keys=True, default=str), len(_SECRET_NUMBERS) + 1)
    return f"{REDACTED} #{number}"


def _image_keys(folder: RunFolder) -> frozenset[str]:
    try:
        parts = json.loads(folder.manifest.read_bytes())["spec"]["observation"]
        return frozenset(name for name, part in parts.items() if part.get("picture"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # the scores can be reported without it
        return frozenset()


def _is_evaluation(row: Row) -> bool:
    return not _EVALUATION_KEYS.isdisjoint(row)


def _drop_invalid_scores(rows: Sequence[Row], warnings: Sequence[tuple[float, int]]) -> int:
    """Removes the return of each evaluation that met an invalid value. Returns how many warnings match no row.

    A row without `eval_episodes` does not record that itself, but the log's warning comes just before it is written.
    """
    evaluations = [row for row in rows if _is_evaluation(row)]
    times, unmatched = [row["time"] for row in evaluations], 0
    for time, episodes in warnings if evaluations else ():
        row = evaluations[min(bisect.bisect_left(times, time - _ROUNDING_SECONDS), len(times) - 1)]
        if abs(row["time"] - time) > _WARNING_SECONDS:
            unmatched += 1
        elif "eval_episodes" not in row:
            row["eval_bad_episodes"] = episodes
    for row in evaluations:
        if row.get("eval_bad_episodes") or not is_number(row.get("eval_return")):
            row.pop("eval_return", None)
            row.setdefault("eval_bad_episodes", 0)  # so that the row still counts as an evaluation
    return unmatched


def _timed_rows(recorded: Sequence[Row], starts: Sequence[float]) -> list[Row]:
    """Adds `seconds`, not counting the time between a stop and a resume. Drops rows of steps that were retaken."""
    rows: list[Row] = []
    seconds, previous = 0.0, 0.0
    for row in recorded:
        started = starts[at - 1] if (at := bisect.bisect_right(starts, row["time"])) else previous or row["time"]
        seconds, previous = seconds + max(0.0, row["time"] - max(previous, started)), row["time"]
        while rows and rows[-1]["env_steps"] > row.get("env_steps", 0):
            rows.pop()
        rows.append({"env_steps": 0} | row | {"seconds": seconds})
    return rows
