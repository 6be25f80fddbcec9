"""Reading a run's metrics.jsonl: its rows, and the evaluations among them."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self, TypeGuard

from volery.common.storage import Readable

Row = dict[str, Any]


class Score(NamedTuple):
    """The result of one evaluation."""

    env_steps: int
    updates: int
    mean: float
    std: float
    episodes: int
    success_rate: float | None

    @classmethod
    def in_row(cls, row: Row) -> Self | None:
        if not is_number(row.get("eval_return")):
            return None
        return cls(
            row.get("eval_env_steps", 0),
            row["eval_updates"] if "eval_updates" in row else row.get("updates", 0),
            row["eval_return"],
            row.get("eval_return_std", 0.0),
            int(row.get("eval_episodes", 1)),
            row.get("eval_success_rate"),
        )


def scores_in(rows: Iterable[Row]) -> list[Score]:
    return [score for row in rows if (score := Score.in_row(row))]


def read_rows(file: Readable) -> Iterator[Row]:
    """Also for starts.jsonl. It yields nothing if there is no such file."""
    with contextlib.suppress(FileNotFoundError), file.open("rb") as lines:
        yield from parse_rows(lines)


def parse_rows(lines: Iterable[bytes]) -> Iterator[Row]:
    for line in lines:
        with contextlib.suppress(ValueError):  # a kill left the line incomplete
            if isinstance(row := json.loads(line), dict) and is_number(row.get("time")):
                yield row


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)
