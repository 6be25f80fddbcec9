"""Taking checkpoints: the learner writes its files, the shards theirs, and one change to the manifest commits them."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from volery.common.messages import LearnerReport
from volery.config.experiment import Experiment
from volery.runs.manifest import (
    LEARNER_FILE,
    POLICY_FILE,
    Checkpoint,
    ManifestFile,
    priorities_file,
)
from volery.supervisor.shards import ShardBroadcast, ShardMonitor


@dataclass
class _Pending:
    name: str
    is_final: bool
    waiting: int
    """How many calls of `request_soon` it answers."""
    counts: dict[str, int] | None = None
    saving: ShardBroadcast[None] | None = None


class Checkpointer:
    """Requests checkpoints when they are due, and commits each once all its files are written."""

    def __init__(
        self, experiment: Experiment, manifest: ManifestFile, shards: ShardMonitor, epoch: int, last: Checkpoint | None
    ) -> None:
        config = experiment.config
        self.committed_at = time.monotonic()
        self.has_final = False
        """Whether the run's final checkpoint is committed."""
        self._manifest = manifest
        self._folder = manifest.folder
        self._shards = shards
        self._names = (f"{epoch}-{number}" for number in itertools.count(1))
        self._config = config.checkpoint
        self._with_priorities = config.algo.prioritized and config.replay.log
        self._max_steps_between = (
            experiment.regime.max_steps_between_checkpoints(config.replay.capacity)
            if experiment.has_replay
            else math.inf
        )
        self._saved_steps, self._saved_updates = (last.env_steps, last.updates) if last else (0, 0)
        self._pending: _Pending | None = None
        self._waiting: list[Callable[[], None]] = []

    @property
    def requested(self) -> str | None:
        return self._pending.name if self._pending else None

    def request_soon(self, when_committed: Callable[[], None]) -> None:
        if self.has_final:
            when_committed()
        else:
            self._waiting.append(when_committed)

    def request_if_due(self, env_steps: int, updates: int, is_final: bool, prepared: int = 0) -> None:
        if self.has_final or self._pending:
            return
        is_due = time.monotonic() - self.committed_at >= self._config.every_seconds
        is_due |= env_steps - self._saved_steps >= self._max_steps_between
        is_due &= (env_steps, prepared + updates) != (self._saved_steps, self._saved_updates)
        if is_final or is_due or self._waiting:
            self._saved_steps, self._saved_updates = env_steps, prepared + updates
            self._pending = _Pending(next(self._names), is_final, len(self._waiting))

    def abandon(self) -> None:
        """The learner has died. Its successor starts from older weights, which must not be saved under this name."""
        self._pending = None

    def poll(self, learner: LearnerReport | None, env_steps: int, episodes: int) -> None:
        if (pending := self._pending) is None:
            return
        path = self._folder.checkpoints / pending.name
        if pending.saving is None and learner and learner.checkpoint and learner.checkpoint[0] == pending.name:
            # The shards save only now, so that every step behind these updates is on disk before the commit.
            pending.counts = {"updates": learner.checkpoint[1], "env_steps": env_steps, "episodes": episodes}
            pending.saving = ShardBroadcast(
                self._shards,
                lambda index, shard: shard.save(path / priorities_file(index) if self._with_priorities else None),
            )
        if pending.saving and pending.counts and pending.saving.poll() is not None:
            self._commit(pending.name, pending.counts)
            self._pending, self.has_final, self.committed_at = None, pending.is_final, time.monotonic()
            for _ in range(len(self._waiting) if pending.is_final else pending.waiting):
                self._waiting.pop(0)()

    def _commit(self, name: str, counts: dict[str, int]) -> None:
        priorities = [priorities_file(i) for i in range(self._manifest.current.shards) if self._with_priorities]
        files = [LEARNER_FILE, POLICY_FILE, *priorities]
        self._manifest.commit_checkpoint(name, files, counts, self._config.keep, self._folder.policy("latest"))
