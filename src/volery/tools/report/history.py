"""What changed between a run's starts: its target, and the user's code."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from volery.tools.report.log import SupervisorLog


class Target(NamedTuple):
    """A value of `steps` that the run had before its present one."""

    steps: int
    reached: int | None
    """Where it was changed, if the run had not got to its end."""


class _Start(NamedTuple):
    steps: int
    updates: int
    time: float | None


@dataclass(frozen=True)
class History:
    origin: str | None = None
    """The record of its first start, which its copies share."""
    starts: int = 0
    earlier_targets: tuple[Target, ...] = ()
    """Only those under which it made updates."""
    code: dict[str, str] | None = None
    """The hashes of the user's modules at the last start. None if they were not recorded."""
    changed_code: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, starts: Sequence[dict[str, Any]], log: SupervisorLog, position_at: Callable[[float], int | None]
    ) -> Self:
        codes = [start["code"] for start in starts if isinstance(start.get("code"), dict)]
        changed = {str(name) for start in starts for name in _listed(start.get("changed_code"))}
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


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _with_targets(starts: Sequence[dict[str, Any]], log: SupervisorLog) -> list[_Start]:
    """Lines of format 1 have no target, and come before any others. The log stands in for them."""
    recorded = [
        _Start(start["steps"], start["updates"], start["time"])
        for start in starts
        if isinstance(start.get("steps"), int) and isinstance(start.get("updates"), int)
    ]
    times = [start["time"] for start in starts] if len(starts) == len(log.starts) else [None] * len(log.starts)
    logged = zip(log.starts[: len(starts) - len(recorded)], times, strict=False)
    return [_Start(old.steps, old.updates, time) for old, time in logged if old.updates is not None] + recorded


def _earlier_targets(starts: Sequence[_Start], position_at: Callable[[float], int | None]) -> tuple[Target, ...]:
    targets: list[Target] = []
    for start, following in itertools.pairwise(starts):
        if following.updates > start.updates:
            if targets and targets[-1].steps == start.steps:
                targets.pop()
            position = None if following.time is None else position_at(following.time)
            targets.append(Target(start.steps, position if position and position < start.steps else None))
    if targets and targets[-1].steps == starts[-1].steps:
        targets.pop()
    return tuple(targets)
