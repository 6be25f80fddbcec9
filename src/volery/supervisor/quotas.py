"""Step quotas for actors, and the count of stored steps. Both stay exact when actors or shards are lost."""

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass

from volery.common.errors import UserError
from volery.config.experiment import Experiment
from volery.runs.manifest import ManifestFile
from volery.supervisor.shards import ShardBroadcast, ShardMonitor

_MAX_QUOTA_STEPS = 4096


@dataclass
class ActorQuota:
    """Of one incarnation of an actor."""

    slot: int
    allocated: int = 0
    random: int = 0
    acknowledged: int = 0

    @property
    def outstanding(self) -> int:
        return self.allocated - self.acknowledged


class QuotaAllocator:
    def __init__(self, stored_steps: int = 0) -> None:
        self.settled = stored_steps
        self.accounts: dict[int, ActorQuota] = {}  # by incarnation

    @property
    def env_steps(self) -> int:
        return self.settled + sum(account.acknowledged for account in self.accounts.values())

    @property
    def allocated(self) -> int:
        return self.settled + sum(account.allocated for account in self.accounts.values())

    def settle(self, incarnation: int, stored_steps: int) -> None:
        """Close an account once every shard refuses its actor. What it did not use can be granted again."""
        self.settled += max(stored_steps, self.accounts.pop(incarnation).acknowledged)

    def allocate(self, incarnations: Collection[int], allowed: int, most_each: int, warmup_steps: int) -> bool:
        """Top these actors up, the neediest first. False if nothing was granted.

        An actor whose predecessor is not settled gets nothing: shards keep one count for each slot.
        """
        first_in_slot: dict[int, int] = {}
        for incarnation, account in self.accounts.items():
            first_in_slot.setdefault(account.slot, incarnation)
        eligible = [self.accounts[number] for number in first_in_slot.values() if number in incarnations]
        before = position = self.allocated
        for account in sorted(eligible, key=lambda account: (account.outstanding, account.allocated)):
            steps = max(0, min(most_each - account.outstanding, allowed - position))
            if (random := min(steps, warmup_steps - position)) > 0:
                account.random += random
            account.allocated += steps
            position += steps
        return position > before


def quota_size(slack_steps: int, remaining_steps: int, actors: int, envs: int) -> int:
    """What one actor may hold at a time: its share of the slack, so that a slow one cannot hold up the rest."""
    return max(envs, min(_MAX_QUOTA_STEPS, math.ceil(min(slack_steps, remaining_steps) / max(1, actors))))


logger = logging.getLogger(__name__)


class StepCounter:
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
        self.is_known = not is_resumed
        """After a resume, that takes every shard's answer."""
        self._config = experiment.config
        self._manifest = manifest
        self._shards = shards
        self._quotas = quotas
        self._settling: dict[int, ShardBroadcast[int]] = {}

    @property
    def is_settled(self) -> bool:
        return not self._settling

    def retire(self, slot: int, incarnation: int) -> None:
        """This actor has ended. Only the shards know how much of its grant it had stored."""
        if self._quotas.accounts[incarnation].allocated:
            self._settling[incarnation] = ShardBroadcast(self._shards, lambda _, shard: shard.retire(slot, incarnation))
        else:
            self._quotas.settle(incarnation, 0)

    def poll(self, updates: int) -> None:
        for worker, missing in self._shards.poll():
            if self.is_known and (missing or not self._config.replay.log or self._shards.damaged):
                self._refill(missing, updates, f"{worker} came back without some of its steps")
        if not self.is_known and None not in self._shards.directory:
            self._count_stored_steps(updates)
        for incarnation, broadcast in list(self._settling.items()):
            if (counts := broadcast.poll()) is not None:
                self._quotas.settle(incarnation, sum(counts))
                del self._settling[incarnation]

    def _count_stored_steps(self, updates: int) -> None:
        """The logs go further than the last checkpoint, unless they have been lost."""
        known = self._shards.inserted + self._manifest.current.lost_steps
        if known > self.regime.total_steps:
            raise UserError(f"{self._manifest.folder} has {known:,} steps already, so --steps cannot be fewer.")
        missing = max(0, self._quotas.settled - known)
        self._quotas.settled, self.is_known = known + missing, True
        if missing or self._shards.damaged:
            how_many = f"{missing:,}" if missing else "some"
            self._refill(missing, updates, f"replay/ lacks {how_many} steps that the run had stored")

    def _refill(self, lost_steps: int, updates: int, what_happened: str) -> None:
        """Updates pause until replay holds a warm-up's worth again, and those steps earn none."""
        missing = max(self._config.algo.warmup_steps, 1) - self._shards.held
        then = "it refills as the run goes on"
        if (
            missing > 0
            and (after := self.regime.after_replay_loss(self._quotas.env_steps, updates, missing)) != self.regime
        ):
            self.regime = after
            then = f"refilling with {missing:,} steps before the next update"
        lost_steps += self._manifest.current.lost_steps
        self._manifest.commit(lost_steps=lost_steps, warmup_steps=self.regime.warmup_steps)
        logger.warning("%s: %s", what_happened, then)
