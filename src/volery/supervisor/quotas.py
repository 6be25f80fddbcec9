"""Step quotas for actors, and the count of stored steps. Both stay exact when actors or shards are lost."""

import logging
import math
import time
from collections.abc import Collection
from dataclasses import dataclass

from volery.common.errors import UserError
from volery.common.messages import ActorReport
from volery.config.experiment import Experiment
from volery.runs.manifest import ManifestFile
from volery.supervisor.shards import ShardBroadcast, ShardMonitor

_USUAL_QUOTA_STEPS, _USUAL_QUOTA_VECTOR_STEPS = 4096, 4

logger = logging.getLogger(__name__)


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


class StepCounter:
    """Corrects the count of stored steps from the shards: after a resume, or the loss of an actor or a shard."""

    def __init__(
        self,
        experiment: Experiment,
        manifest: ManifestFile,
        shards: ShardMonitor,
        quotas: QuotaAllocator,
        is_resumed: bool,
    ) -> None:
        self.regime = experiment.regime.with_warmup(manifest.current.warmup_steps)
        """Its warm-up grows by the steps that refill lost replay."""
        self._config = experiment.config
        self._manifest = manifest
        self._shards = shards
        self._quotas = quotas
        self._settling: dict[int, ShardBroadcast[int]] = {}
        self._from_clients: dict[int, int] = {}  # by shard, as last counted
        self._start(is_resumed)

    def _start(self, is_resumed: bool) -> None:
        self.is_known = not is_resumed
        """Whether the count is known. After a resume, every shard must answer first."""

    @property
    def is_settled(self) -> bool:
        return not self._settling

    def retire(self, slot: int, incarnation: int, will_restart: bool = True) -> None:
        """Call when an actor has ended. Only the shards know how much of its quota it had stored."""
        if self._quotas.by_incarnation[incarnation].allocated:
            self._settling[incarnation] = ShardBroadcast(self._shards, lambda _, shard: shard.retire(slot, incarnation))
        else:
            self._quotas.settle(incarnation, 0)

    def poll(self, updates: int) -> None:
        for worker, missing in self._shards.poll():
            if self.is_known and (missing or not self._config.replay.log or self._shards.damaged):
                self._refill(missing, updates, f"{worker} came back without some of its steps")
        if not self.is_known and None not in self._shards.directory:
            self._count_stored_steps(updates)
        self.count_client_steps()
        for incarnation, broadcast in list(self._settling.items()):
            if (counts := broadcast.poll()) is not None:
                self._quotas.settle(incarnation, sum(counts))
                del self._settling[incarnation]

    def count_client_steps(self) -> None:
        """Only the shards know which of a client's steps were repeats."""
        for index, stats in enumerate(self._shards.stats):
            if stats and self.is_known:
                self._quotas.settled += max(0, stats.from_clients - self._from_clients.get(index, 0))
                self._from_clients[index] = stats.from_clients

    def _count_stored_steps(self, updates: int) -> None:
        """The logs go further than the last checkpoint, unless they have been lost."""
        known = self._shards.inserted + self._manifest.current.lost_steps
        self._from_clients = {index: stats.from_clients for index, stats in enumerate(self._shards.stats) if stats}
        if known > self.regime.total_steps and not self._config.listen:
            raise UserError(f"{self._manifest.folder} has {known:,} steps already, so --steps cannot be fewer.")
        missing = max(0, self._quotas.settled - known)
        self._quotas.settled, self.is_known = known + missing, True
        if missing or self._shards.damaged:
            how_many = f"{missing:,}" if missing else "some"
            self._refill(missing, updates, f"replay/ lacks {how_many} steps that the run had stored")

    def _refill(self, lost_steps: int, updates: int, what_happened: str) -> None:
        """Pauses updates until replay holds as many steps as a warm-up again. Those steps earn no updates."""
        missing = max(self._config.algo.warmup_steps, 1) - self._shards.held
        then = "it refills as the run goes on"
        refilling = self.regime.after_replay_loss(self._quotas.env_steps, updates, missing)
        if missing > 0 and refilling != self.regime:
            self.regime = refilling
            then = f"refilling with {missing:,} steps before the next update"
        lost_steps += self._manifest.current.lost_steps
        self._manifest.commit(lost_steps=lost_steps, warmup_steps=self.regime.warmup_steps)
        logger.warning("%s: %s", what_happened, then)


class CheckpointedStepCounter(StepCounter):
    """The count of a run without replay. It goes back to the last checkpoint whenever the learner does."""

    def _start(self, is_resumed: bool) -> None:
        self.is_known = True
        self._go_back()

    def retire(self, slot: int, incarnation: int, will_restart: bool = True) -> None:
        self._quotas.settle(incarnation, 0)
        if will_restart:
            self._go_back()

    def _go_back(self) -> None:
        last = self._manifest.newest_intact()
        steps, updates = (last.env_steps, last.updates) if last else (0, 0)
        is_complete = self.regime.is_complete(steps, updates)  # with the last few steps, which make no whole rollout
        self._quotas.settled = steps if is_complete else updates * self.regime.rollout_steps
        if self._quotas.settled > self.regime.total_steps:
            raise UserError(f"{self._manifest.folder} has {steps:,} steps already, so --steps cannot be fewer.")
