"""Keeping the count of stored steps true when actors and shards are lost, and after a resume."""

import logging
from dataclasses import replace

from volery.common.errors import UserError
from volery.config.experiment import Experiment
from volery.runs.manifest import ManifestFile
from volery.supervisor.ledger import Ledger
from volery.supervisor.shards import Broadcast, Shards

logger = logging.getLogger(__name__)


class StepCount:
    def __init__(
        self, experiment: Experiment, manifest: ManifestFile, shards: Shards, ledger: Ledger, is_resumed: bool
    ) -> None:
        self.pacing = replace(experiment.pacing, warmup_steps=manifest.current.warmup_steps)
        """Its warm-up grows by the steps that refill lost replay."""
        self.is_known = not is_resumed
        """After a resume, that takes every shard's answer."""
        self._config = experiment.config
        self._manifest = manifest
        self._shards = shards
        self._ledger = ledger
        self._settling: dict[int, Broadcast[int]] = {}

    @property
    def is_settled(self) -> bool:
        return not self._settling

    def retire(self, slot: int, incarnation: int) -> None:
        """This actor has ended. Only the shards know how much of its grant it had stored."""
        if self._ledger.accounts[incarnation].granted:
            self._settling[incarnation] = Broadcast(self._shards, lambda _, shard: shard.retire(slot, incarnation))
        else:
            self._ledger.settle(incarnation, 0)

    def poll(self, updates: int) -> None:
        for member, missing in self._shards.poll():
            if self.is_known and (missing or not self._config.replay.log or self._shards.damaged):
                self._refill(missing, updates, f"{member} came back without some of its steps")
        if not self.is_known and None not in self._shards.directory:
            self._count_stored_steps(updates)
        for incarnation, broadcast in list(self._settling.items()):
            if (counts := broadcast.poll()) is not None:
                self._ledger.settle(incarnation, sum(counts))
                del self._settling[incarnation]

    def _count_stored_steps(self, updates: int) -> None:
        """The logs go further than the last checkpoint, unless they have been lost."""
        known = self._shards.inserted + self._manifest.current.lost_steps
        if known > self.pacing.total_steps:
            raise UserError(f"{self._manifest.folder} has {known:,} steps already, so --steps cannot be fewer.")
        missing = max(0, self._ledger.settled - known)
        self._ledger.settled, self.is_known = known + missing, True
        if missing or self._shards.damaged:
            how_many = f"{missing:,}" if missing else "some"
            self._refill(missing, updates, f"replay/ lacks {how_many} steps that the run had stored")

    def _refill(self, lost_steps: int, updates: int, what_happened: str) -> None:
        """Updates pause until replay holds a warm-up's worth again, and those steps earn none."""
        missing = max(self._config.algo.warmup_steps, 1) - self._shards.held
        then = "it refills as the run goes on"
        if missing > 0 and self.pacing.samples_replay:
            self.pacing = self.pacing.refilling(self._ledger.env_steps, updates, missing)
            then = f"refilling with {missing:,} steps before the next update"
        lost_steps += self._manifest.current.lost_steps
        self._manifest.commit(lost_steps=lost_steps, warmup_steps=self.pacing.warmup_steps)
        logger.warning("%s: %s", what_happened, then)
