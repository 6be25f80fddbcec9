"""The arithmetic of the steady ratio: pure, and in fractions so that it is exact."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self


@dataclass(frozen=True)
class Pacing:
    total_steps: int
    warmup_steps: int
    updates_per_step: Fraction
    max_lag: int
    free_running: bool = False
    """Actors never wait for the learner, which does as many of the due updates as it can."""
    in_rounds: bool = False
    """Each update takes the steps that its own weights took, all of them and no others."""
    offline_updates: int = 0
    """Those of a run that takes no steps."""

    @classmethod
    def rounds(cls, total_steps: int, round_steps: int) -> Self:
        return cls(total_steps, 0, Fraction(1, round_steps), 0, in_rounds=True)

    @classmethod
    def offline(cls, updates: int, max_lag: int) -> Self:
        return cls(0, 0, Fraction(1), max_lag, offline_updates=updates)

    def updates_due(self, env_steps: int) -> int:
        return self.offline_updates + max(0, math.floor(self.updates_per_step * (env_steps - self.warmup_steps)))

    def steps_allowed(self, published_updates: int | None) -> int:
        """The last step that these weights may take: before it, at most `max_lag` more updates are due.

        When the learner has done and published all that is due this allows one more step, so the two never deadlock.
        """
        if self.free_running:
            return self.total_steps
        if published_updates is None:  # there is no learner at the moment
            return min(self.total_steps, self.warmup_steps)
        ahead = math.ceil((published_updates + self.max_lag + 1) / self.updates_per_step)
        return min(self.total_steps, self.warmup_steps + ahead)

    def position(self, env_steps: int, updates: int) -> int:
        """How far the run is, in the unit that its length is given in."""
        return updates if self.offline_updates else env_steps

    def round(self, env_steps: int) -> int | None:
        """The one that is being played, if the run goes in rounds."""
        return self.updates_due(env_steps) if self.in_rounds else None

    @property
    def samples_replay(self) -> bool:
        """If not, lost steps need no refill: a round is passed over, and an offline run has none."""
        return not (self.in_rounds or self.offline_updates)

    @property
    def total_updates(self) -> int:
        return self.updates_due(self.total_steps)

    @property
    def slack_steps(self) -> int:
        """How far the actors may run ahead of the learner."""
        return self.total_steps if self.free_running else math.ceil((self.max_lag + 1) / self.updates_per_step)

    def refilling(self, env_steps: int, updates: int, missing_steps: int) -> Self:
        """After replay was lost: no further update is due until `missing_steps` more steps are stored."""
        paid_for = math.floor(updates / self.updates_per_step)
        return replace(self, warmup_steps=max(self.warmup_steps, env_steps + missing_steps - paid_for))
