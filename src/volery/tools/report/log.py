"""What only logs/supervisor.log says of a run whose records have format 1."""

import contextlib
import io
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from volery.common.storage import Readable

_LINE = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}) [A-Z]+ (.*)")
_START = re.compile(r"\S+ on .+ for (\d[\d,]*) steps, seed \d+$")
_LEARNER = re.compile(r"learner: .*from update (\d[\d,]*)")
_END = re.compile(r"(finished|stopped|failed) at .* updates$")
_BAD_EPISODES = re.compile(r"a bad number cut (\d+) evaluation episodes short")
_ZONE_SECONDS = 900  # every time zone is a whole number of these from UTC


@dataclass
class LoggedStart:
    """Its times are the local time of the machine that trained, read as if that were UTC."""

    time: float
    steps: int
    updates: int | None = None
    """Done before it. None if its learner never came up."""
    end_time: float | None = None
    bad_evaluations: list[tuple[float, int]] = field(default_factory=list)
    """The time of each, and the episodes that were cut short."""


@dataclass(frozen=True)
class SupervisorLog:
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
                    _take(starts, datetime.fromisoformat(f"{line[1]}+00:00").timestamp(), line[2])
        return cls(starts)

    def bad_evaluations(self, last_start_time: float, last_row_time: float) -> list[tuple[float, int]]:
        """With Unix times. The log names no time zone, so that is found from a moment that is recorded twice."""
        if not self.starts:
            return []
        last = self.starts[-1]
        ahead = last.time - last_start_time if last.end_time is None else last.end_time - last_row_time
        zone = round(ahead / _ZONE_SECONDS) * _ZONE_SECONDS
        return [(time - zone, episodes) for start in self.starts for time, episodes in start.bad_evaluations]


def _take(starts: list[LoggedStart], time: float, message: str) -> None:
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
