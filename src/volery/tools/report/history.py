"""What changed between a run's starts: its target, and the user's code. For format 1, only its log says."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, Self

from volery.common.storage import Readable

# These match the log lines that released versions wrote, so they must not follow changes to today's wording.
_LINE = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}) [A-Z]+ (.*)")
_START = re.compile(r"\S+ on .+ for (\d[\d,]*) steps, seed \d+$")
_LEARNER = re.compile(r"learner: .*from update (\d[\d,]*)")
_END = re.compile(r"(finished|stopped|failed) at .* updates$")
_BAD_EPISODES = re.compile(r"a bad number cut (\d+) evaluation episodes short")
_ZONE_SECONDS = 900  # every time zone is a whole number of these from UTC


@dataclass
class LoggedStart:
    """One start of a run, as its log records it. Times are the training machine's local time, read as UTC."""

    time: float
    steps: int
    updates: int | None = None
    """The updates done before this start. None if its learner never came up."""
    end_time: float | None = None
    bad_evaluations: list[tuple[float, int]] = field(default_factory=list)
    """For each evaluation that met an invalid value, its time and the number of episodes affected."""


@dataclass(frozen=True)
class SupervisorLog:
    """The starts that a supervisor's log records."""

    starts: list[LoggedStart]

    @classmethod
    def read(cls, path: Readable) -> Self:
        starts: list[LoggedStart] = []
        with (
            contextlib.suppress(OSError),
            io.TextIOWrapper(path.open("rb"), encoding="utf-8", errors="replace") as file,
        ):
            for line in filter(None, map(_LINE.match, file)):
                with contextlib.suppress(ValueError):
                    _parse_message(starts, datetime.fromisoformat(f"{line[1]}+00:00").timestamp(), line[2])
        return cls(starts)

    def bad_evaluations(self, last_start_time: float, last_row_time: float) -> list[tuple[float, int]]:
        """Returns them with Unix times. The log names no time zone, so that is found from a moment recorded twice."""
        if not self.starts:
            return []
        last = self.starts[-1]
        ahead = last.time - last_start_time if last.end_time is None else last.end_time - last_row_time
        zone = round(ahead / _ZONE_SECONDS) * _ZONE_SECONDS
        return [(time - zone, episodes) for start in self.starts for time, episodes in start.bad_evaluations]


def _parse_message(starts: list[LoggedStart], time: float, message: str) -> None:
    if found := _START.match(message):
        starts.append(LoggedStart(time, int(found[1].replace(",", ""))))
    elif not starts:
        return
    elif (found := _LEARNER.match(message)) and starts[-1].updates is None:
        starts[-1].updates = int(found[1].replace(",", ""))
    elif found := _BAD_EPISODES.match(message):
        starts[-1].bad_evaluations.append((time, int(found[1])))
    elif _END.match(message):
        starts[-1].end_time = time


class StepTarget(NamedTuple):
    """A value of `steps` that the run had before its present one."""

    steps: int
    reached: int | None
    """The step at which it was changed, if the run had not reached it."""


class _Start(NamedTuple):
    steps: int
    updates: int
    time: float | None


@dataclass(frozen=True)
class RunHistory:
    """What changed between the starts of a run."""

    origin: str | None = None
    """The record of its first start, which its copies share."""
    starts: int = 0
    earlier_targets: tuple[StepTarget, ...] = ()
    """The earlier values of `steps` under which the run made updates."""
    code: dict[str, str] | None = None
    """The hashes of the user's modules at the last start. None if they were not recorded."""
    changed_code: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, starts: Sequence[dict[str, Any]], log: SupervisorLog, position_at: Callable[[float], int | None]
    ) -> Self:
        codes = [start["code"] for start in starts if isinstance(start.get("code"), dict)]
        changed = {str(name) for start in starts for name in _as_list(start.get("changed_code"))}
        changed |= {
            name for old, new in itertools.pairwise(codes) for name in old if old[name] != new.get(name, old[name])
        }
        return cls(
            origin=json.dumps(starts[0], sort_keys=True) if starts and "format" in starts[0] else None,
            starts=len(starts),
            earlier_targets=_earlier_targets(_with_targets(starts, log), position_at),
            code={name: str(digest) for name, digest in codes[-1].items()} if codes else None,
            changed_code=tuple(sorted(changed)),
        )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _with_targets(starts: Sequence[dict[str, Any]], log: SupervisorLog) -> list[_Start]:
    """Starts of format 1 have no target, so it is taken from the log. They come before any others."""
    recorded = [
        _Start(start["steps"], start["updates"], start["time"])
        for start in starts
        if isinstance(start.get("steps"), int) and isinstance(start.get("updates"), int)
    ]
    times = [start["time"] for start in starts] if len(starts) == len(log.starts) else [None] * len(log.starts)
    logged = zip(log.starts[: len(starts) - len(recorded)], times, strict=False)
    return [_Start(old.steps, old.updates, time) for old, time in logged if old.updates is not None] + recorded


def _earlier_targets(starts: Sequence[_Start], position_at: Callable[[float], int | None]) -> tuple[StepTarget, ...]:
    targets: list[StepTarget] = []
    for start, following in itertools.pairwise(starts):
        if following.updates > start.updates:
            if targets and targets[-1].steps == start.steps:
                targets.pop()
            position = None if following.time is None else position_at(following.time)
            targets.append(StepTarget(start.steps, position if position and position < start.steps else None))
    if targets and targets[-1].steps == starts[-1].steps:
        targets.pop()
    return tuple(targets)
