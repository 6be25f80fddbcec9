"""The count of a run's stored steps, which stays exact when actors or shards are lost."""

import logging

from volery.common.errors import UserError
from volery.config.experiment import Experiment
from volery.runs.manifest import ManifestFile
from volery.supervisor.quotas import QuotaAllocator
from volery.supervisor.shards import ShardBroadcast, ShardMonitor

logger = logging.getLogger(__name__)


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
        if known > self.regime.total_steps and not self._config.may_exceed_steps:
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
