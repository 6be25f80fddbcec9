"""Taking checkpoints: the learner writes its files, the shards theirs, and one change to the manifest commits them."""

import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from volery.common.futures import start_call
from volery.common.messages import LearnerReport
from volery.config.experiment import Experiment
from volery.runs.manifest import (
    LEARNER_FILE,
    POLICY_FILE,
    Checkpoint,
    ManifestFile,
    priorities_file,
)
from volery.runtime.base import saves_in_background
from volery.supervisor.shards import ShardBroadcast, ShardMonitor


@dataclass
class _Pending:
    name: str
    is_final: bool
    waiting: int
    """How many calls of `request_soon` it answers."""
    counts: dict[str, int] | None = None
    saving: ShardBroadcast[None] | None = None
    checksums: Future[dict[str, str]] | None = None
    cleanup: Future[None] | None = None
    """None until it is committed."""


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
        self._committed_updates, self._experiment = self._saved_updates, experiment
        self._in_background = saves_in_background(experiment, manifest.folder)
        self._pending: _Pending | None = None
        self._waiting: list[Callable[[], None]] = []

    @property
    def requested(self) -> str | None:
        return self._pending.name if self._pending and not self._pending.cleanup else None

    @property
    def is_busy(self) -> bool:
        return self._pending is not None

    @property
    def steps_allowed(self) -> float:
        """Beyond this, collection waits for a checkpoint, or a restarted learner would not find its steps.

        Inline, a checkpoint takes no time, and no result may depend on when one is due.
        """
        experiment, config = self._experiment, self._experiment.config
        if config.is_deterministic or not experiment.has_replay:
            return math.inf
        return experiment.regime.steps_allowed_after_checkpoint(self._committed_updates, config.replay.capacity)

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
        is_due |= env_steps >= self.steps_allowed and updates > self._committed_updates
        if is_final or is_due or self._waiting:
            self._saved_steps, self._saved_updates = env_steps, prepared + updates
            self._pending = _Pending(next(self._names), is_final, len(self._waiting))

    def abandon(self) -> None:
        """The learner has died. Its successor starts from older weights, which must not be saved under this name."""
        if self.requested:
            self._pending = None

    def poll(self, learner: LearnerReport | None, env_steps: int, episodes: int) -> None:
        if (pending := self._pending) is None:
            return
        path = self._folder.checkpoints / pending.name
        if pending.saving is None and learner and learner.checkpoint and learner.checkpoint[0] == pending.name:
            # The shards save only now, so that every step behind these updates is durable before the commit.
            pending.counts = {"updates": learner.checkpoint[1], "env_steps": env_steps, "episodes": episodes}
            pending.saving = ShardBroadcast(
                self._shards,
                lambda index, shard: shard.save(path / priorities_file(index) if self._with_priorities else None),
            )
        if pending.saving and not pending.checksums and pending.saving.poll() is not None:
            priorities = [priorities_file(i) for i in range(self._manifest.current.shards) if self._with_priorities]
            read = partial(self._manifest.checksums, pending.name, [LEARNER_FILE, POLICY_FILE, *priorities])
            pending.checksums = start_call(read, self._in_background)
        if pending.counts and pending.checksums and pending.checksums.done() and not pending.cleanup:
            self._manifest.commit_checkpoint(
                pending.name, pending.checksums.result(), pending.counts, self._config.keep
            )
            self._committed_updates = pending.counts["updates"]
            follow = partial(self._manifest.follow_commit, self._folder.policy("latest"))
            pending.cleanup = start_call(follow, self._in_background)
        if pending.cleanup and pending.cleanup.done():
            self._pending = None
            pending.cleanup.result()
            self.has_final, self.committed_at = pending.is_final, time.monotonic()
            for _ in range(len(self._waiting) if pending.is_final else pending.waiting):
                self._waiting.pop(0)()
