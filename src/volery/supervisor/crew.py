"""The roles' processes: starting them, noticing their faults, and replacing them."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from volery.common.errors import RunFailed
from volery.common.messages import Heartbeat
from volery.common.roles import INCARNATIONS_PER_EPOCH, RoleName
from volery.config.schema import RecoveryConfig
from volery.runtime.base import Ending, Location, Process

_FIRST_BACK_OFF_SECONDS = 0.5
_LONGEST_BACK_OFF_SECONDS = 30.0
_DELIVERING_SECONDS = 5.0

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Member:
    """One role's place in the run, which outlasts its processes."""

    role: RoleName
    index: int
    incarnation: int = 0
    process: Process | None = None
    location: Location | None = None
    heartbeat: Heartbeat[Any] | None = None
    silent_seconds: float = 0.0
    has_worked: bool = False
    progress: int = 0
    restarts: int = 0
    repeats: int = 0
    """Faults since its last progress, which set the back-off."""
    excused: int = 0
    """Those of them that do not count towards ending the run."""
    last_fault: str | None = None
    start_at: float = 0.0
    dismissed_at: float | None = None

    def __str__(self) -> str:
        return f"{self.role} {self.index}" if self.role in ("actor", "shard") else f"the {self.role}"

    @property
    def is_overdue(self) -> bool:
        """It was dismissed, and its time to deliver its steps is up."""
        return self.dismissed_at is not None and time.monotonic() - self.dismissed_at > _DELIVERING_SECONDS

    @property
    def is_closing(self) -> bool:
        return bool(self.process and self.heartbeat and self.heartbeat.closing)

    def hear(self, heartbeat: Heartbeat[Any] | None) -> bool:
        """False if it is no news."""
        if heartbeat is None or (self.heartbeat and self.heartbeat.beat == heartbeat.beat):
            return False
        self.heartbeat, self.silent_seconds = heartbeat, 0.0
        self.has_worked |= "working" in heartbeat.seconds
        if heartbeat.report.progress > self.progress:
            self.progress, self.repeats, self.excused = heartbeat.report.progress, 0, 0
        return True


class Crew:
    def __init__(self, config: RecoveryConfig, epoch: int, launch: Callable[[Member], Process]) -> None:
        self.members: list[Member] = []
        self.restarts: Counter[tuple[str, str]] = Counter()  # by role and cause
        self._config = config
        self._launch = launch
        self._incarnations = itertools.count(epoch * INCARNATIONS_PER_EPOCH + 1)

    def of(self, role: RoleName) -> list[Member]:
        """Those that have not left."""
        return [m for m in self.members if m.role == role and (m.process or m.dismissed_at is None)]

    def hire(self, role: RoleName, index: int = 0) -> Member:
        """A place that was given up is taken again, with its count of restarts."""
        member = next((m for m in self.members if (m.role, m.index) == (role, index)), None)
        if member is None:
            self.members.append(member := Member(role, index))
        member.dismissed_at = None
        return member

    def dismiss(self, member: Member, at_once: bool = False) -> None:
        """It gets a few seconds to deliver its steps, unless `at_once`, and then closes its environments."""
        if member.dismissed_at is None:
            member.dismissed_at = time.monotonic() - _DELIVERING_SECONDS * at_once

    def start_due(self) -> Iterator[Member]:
        for member in self.members:
            if not member.process and member.dismissed_at is None and time.monotonic() >= member.start_at:
                member.incarnation = next(self._incarnations)
                member.location, member.heartbeat, member.silent_seconds, member.has_worked = None, None, 0.0, False
                if member.role != "learner":  # which goes back to a checkpoint, and has to get further than before
                    member.progress = 0
                member.process = self._launch(member)
                yield member

    def reap(self, elapsed_seconds: float) -> Iterator[Member]:
        """Those whose process is over. `elapsed_seconds` counts towards a hang."""
        for member in self.members:
            if member.process and (ending := self._ending(member, member.process, elapsed_seconds)):
                member.process.kill()
                member.process = None
                if ending.kind == "fatal":
                    raise RunFailed(ending.summary)
                if member.dismissed_at is None:
                    self._schedule_restart(member, ending)
                yield member

    def kill_all(self, *roles: RoleName) -> None:
        """By default, of every role."""
        for member in self.members:
            if member.process and member.role in (roles or [member.role]):
                member.process.kill()
                member.process = None

    def _ending(self, member: Member, process: Process, elapsed_seconds: float) -> Ending | None:
        ending = process.poll()
        member.location = process.location
        if ending:
            return ending
        if member.dismissed_at is not None and member.heartbeat is None:
            return Ending("finished")
        if member.location:  # waiting for a node is not a hang
            member.silent_seconds += elapsed_seconds
        if member.is_closing:
            cause = f"{member} had not closed its environments after {self._config.start_seconds:g} s, and was killed."
            is_late = member.silent_seconds > self._config.start_seconds
            return (
                Ending("fatal", f"{cause}\nIf close() needs longer, raise recovery.start_seconds.") if is_late else None
            )
        setting = "hang_seconds" if member.has_worked or member.dismissed_at is not None else "start_seconds"
        if member.silent_seconds > (limit := getattr(self._config, setting)):
            return Ending("hung", f"it was silent for {limit:g} s (recovery.{setting})", process.last_output())
        return None

    def _schedule_restart(self, member: Member, ending: Ending) -> None:
        member.last_fault = f"{ending.kind}: {ending.summary}"
        member.repeats += ending.kind not in ("node_lost", "displaced")
        if member.repeats - member.excused >= self._config.max_repeats:
            times = f"{member.repeats} times with no progress in between" if member.repeats > 1 else "once"
            raise RunFailed(f"{member} failed {times}: {ending.summary}\n\n{ending.detail}".strip())
        member.restarts += 1
        self.restarts[member.role, ending.kind] += 1
        delay = min(_FIRST_BACK_OFF_SECONDS * (2 ** min(member.repeats - 1, 10) - 1), _LONGEST_BACK_OFF_SECONDS)
        member.start_at = time.monotonic() + delay
        more = "; more in logs/supervisor.log" if ending.detail else ""
        logger.warning("%s is being replaced: %s%s", member, ending.summary, more)
        if ending.detail:
            logger.debug("%s", ending.detail)
