"""Step quotas for actors, which add up exactly even when actors are lost."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass

from volery.common.messages import ActorReport

_USUAL_QUOTA_STEPS, _USUAL_QUOTA_VECTOR_STEPS = 4096, 4


@dataclass
class ActorQuota:
    """The steps that one incarnation of an actor may take, and how many of them replay has acknowledged."""

    slot: int
    allocated: int = 0
    random: int = 0
    """How many of the allocated steps belong to the warm-up."""
    acknowledged: int = 0
    first_step: int | None = None
    """The steps that the run had allocated when this actor first could be given some."""
    min_updates: int = 0
    """None of its outstanding steps is of weights with fewer updates."""

    @property
    def outstanding(self) -> int:
        return self.allocated - self.acknowledged

    def follow(self, report: ActorReport) -> None:
        self.acknowledged, self.min_updates = report.acknowledged, max(self.min_updates, report.min_updates)


class QuotaAllocator:
    """Splits the allowed steps among the actors, so that exactly --steps steps are stored whichever dies."""

    def __init__(self, stored_steps: int = 0) -> None:
        self.settled = stored_steps
        """The steps that were stored by actors that have ended, and by outside clients."""
        self.by_incarnation: dict[int, ActorQuota] = {}  # by incarnation

    @property
    def env_steps(self) -> int:
        return self.settled + sum(quota.acknowledged for quota in self.by_incarnation.values())

    @property
    def allocated(self) -> int:
        return self.settled + sum(quota.allocated for quota in self.by_incarnation.values())

    def settle(self, incarnation: int, stored_steps: int) -> None:
        """Closes an actor's quota, once every shard refuses that actor. Its unused steps can be allocated again."""
        self.settled += max(stored_steps, self.by_incarnation.pop(incarnation).acknowledged)

    def oldest_outstanding(self, required_updates: int) -> int:
        """The fewest updates of any weights whose steps may still arrive. Call it before each `allocate`.

        An actor hears of `required_updates` no later than of its next quota.
        """
        for quota in self.by_incarnation.values():
            if not quota.outstanding:
                quota.min_updates = required_updates
        return min((quota.min_updates for quota in self.by_incarnation.values()), default=required_updates)

    def allocate(self, incarnations: Collection[int], allowed: int, max_per_actor: int, warmup_steps: int) -> bool:
        """Tops up these actors' quotas, the smallest first. Returns False if nothing was allocated.

        An actor whose predecessor is not settled gets nothing: shards keep one count for each slot.
        """
        first_in_slot: dict[int, int] = {}
        for incarnation, quota in self.by_incarnation.items():
            first_in_slot.setdefault(quota.slot, incarnation)
        eligible = [self.by_incarnation[number] for number in first_in_slot.values() if number in incarnations]
        before = position = self.allocated
        for quota in sorted(eligible, key=lambda quota: (quota.outstanding, quota.allocated)):
            quota.first_step = position if quota.first_step is None else quota.first_step
            steps = max(0, min(max_per_actor - quota.outstanding, allowed - position))
            if (random := min(steps, warmup_steps - position)) > 0:
                quota.random += random
            quota.allocated += steps
            position += steps
        return position > before


def quota_size(slack_steps: int, remaining_steps: int, actors: int, envs: int, wanted_steps: int = 0) -> int:
    """The most unused steps that one actor may hold: its share of the slack, so a slow one cannot block the rest.

    `wanted_steps` is what all actors together should have at least: a whole rollout, or a second's steps.
    """
    actors = max(1, actors)
    limit = max(_USUAL_QUOTA_STEPS, _USUAL_QUOTA_VECTOR_STEPS * envs, math.ceil(wanted_steps / actors))
    return max(envs, min(limit, math.ceil(min(slack_steps, remaining_steps) / actors)))


class StepRate:
    """The steps that a run stored in the last second or so."""

    def __init__(self, uses_time: bool) -> None:
        """Without `uses_time` it is always 0, as no result of an inline run may depend on the time."""
        self._uses_time, self._rate = uses_time, 0
        self._mark: tuple[float, int] | None = None

    def per_second(self, env_steps: int) -> int:
        now = time.monotonic()
        since, steps = self._mark = self._mark or (now, env_steps)
        if self._uses_time and now - since >= 1:
            self._rate, self._mark = int((env_steps - steps) / (now - since)), (now, env_steps)
        return self._rate
