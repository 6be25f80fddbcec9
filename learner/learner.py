"""The learner role: runs the updates that are due, and publishes the weights."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, Self

from volery.common.agent import Weights
from volery.common.messages import CONTROL_KEY, ControlState, LearnerReport, weights_key
from volery.common.roles import RoleFinished, Waiting
from volery.common.store import StoreClient
from volery.learner.backend.hardware import gpu_memory_bytes
from volery.learner.prefetcher import Prefetcher
from volery.learner.trainer import Trainer


class LearnerRegime(Protocol):
    """The part of the run's regime that the learner uses. `volery.config.regimes.Regime` explains each member."""

    @property
    def warmup_steps(self) -> int: ...

    @property
    def publish_every(self) -> int: ...

    @property
    def total_updates(self) -> int: ...

    def updates_due(self, env_steps: int) -> int: ...

    def steps_allowed(self, published_updates: int | None) -> int: ...

    def has_learned(self, position: int, env_steps: int, updates: int) -> bool: ...

    def with_warmup(self, warmup_steps: int) -> Self: ...


class Learner:
    """The role that trains: it follows the control state, runs updates, publishes weights and saves checkpoints."""

    def __init__(
        self,
        incarnation: int,
        trainer: Trainer,
        prefetcher: Prefetcher,
        regime: LearnerRegime,
        store: StoreClient,
        save_checkpoint: Callable[[str], Future[None]],
        send_weights: Callable[[], None] | None = None,
        keep_policies: Callable[[Callable[[int], bool]], None] = lambda _: None,
    ) -> None:
        """`send_weights` takes the place of publishing them in the store.

        `keep_policies` is called between updates, with a function that says if a position has been learned from.
        """
        self._keep_policies = keep_policies
        self._send_weights = send_weights or self._post_weights
        self._incarnation = incarnation
        self._trainer = trainer
        self._prefetcher = prefetcher
        self._regime = regime
        self._store = store
        self._save_checkpoint = save_checkpoint
        self._publish_every = regime.publish_every
        self.checkpoint: tuple[str, int] | None = None
        self._saving: tuple[str, int, Future[None]] | None = None
        self._starved_at: int | None = None
        self._health: dict[str, float] = {}
        self._measured_at = trainer.updates - self._publish_every
        self._env_steps, self._first_update = 0, trainer.updates
        self._publish()

    def step(self) -> Waiting | None:
        control = self._store.watch(CONTROL_KEY, ControlState)
        return self.work(control, control.env_steps) if control else Waiting("supervisor")

    def work(self, control: ControlState, env_steps: int) -> Waiting | None:
        """One step of the role, in a run that has taken `env_steps`."""
        if control.learner < self._incarnation:
            return Waiting("supervisor")
        if control.learner > self._incarnation:
            raise RoleFinished
        self._env_steps = env_steps
        if control.warmup_steps != self._regime.warmup_steps:
            self._regime = self._regime.with_warmup(control.warmup_steps)
        self._keep_policies(lambda position: self._regime.has_learned(position, env_steps, self._trainer.updates))
        self._save(control.checkpoint)

        if not (self._trainer.is_prepared or control.halted):
            self._trainer.prepare()
            self._metrics |= self._trainer.metrics()
            if self._trainer.is_prepared:
                self._publish()
            return None
        due = self._regime.updates_due(env_steps) - self._trainer.updates
        if due > 0 and not control.halted:
            return self._update(control, due)
        blocks_actors = env_steps >= self._regime.steps_allowed(self._published)
        if blocks_actors or control.halted:
            self.publish()
        return Waiting("supervisor" if control.halted else "actors")

    def publish(self) -> None:
        """Does nothing if the latest weights are published already."""
        if self._published < self._trainer.updates:
            self._publish()

    def report(self) -> LearnerReport:
        return LearnerReport(
            # Env steps count as progress, because the learner has no updates to do during the warm-up.
            progress=self._trainer.prepared + self._trainer.updates + self._env_steps,
            prepared=self._trainer.prepared,
            updates=self._trainer.updates,
            has_updated=self._trainer.updates > self._first_update,
            published=self._published,
            starved_at=self._starved_at,
            checkpoint=self.checkpoint,
            metrics=self._metrics,
        )

    def close(self) -> None:
        pass

    def _save(self, requested: str | None) -> None:
        """A checkpoint is reported once its files are written."""
        if requested and not self._saving and (self.checkpoint is None or self.checkpoint[0] != requested):
            self._saving = requested, self._trainer.updates, self._save_checkpoint(requested)
        if self._saving and self._saving[2].done():
            self._saving[2].result()
            self.checkpoint, self._saving, self._store.needs_sync = self._saving[:2], None, True

    def _update(self, control: ControlState, due: int) -> Waiting | None:
        progress = self._trainer.updates / self._regime.total_updates
        batch = self._prefetcher.take(due, progress, control.shards)
        if isinstance(batch, Waiting):
            if self._prefetcher.source.starved and batch.until is None:
                self._starved_at = self._env_steps
            return batch
        self._starved_at, self._trainer.cursor = None, self._prefetcher.cursor
        if batch is None:
            self._trainer.updates += 1  # the batch was lost, so its update is skipped
        else:
            self._prefetcher.update_priorities(self._trainer.update(batch, progress))
            if self._trainer.updates - self._measured_at >= self._publish_every:
                self._health, self._measured_at = self._trainer.health(), self._trainer.updates
        if self._trainer.updates - self._published >= self._publish_every:
            self._publish()
        return None

    def _post_weights(self) -> None:
        weights = Weights((self._incarnation, self._trainer.updates), self._trainer.policy_weights())
        self._store.post(weights_key(self._incarnation), weights.encode())

    def _publish(self) -> None:
        self._send_weights()
        self._published, self._metrics = self._trainer.updates, self._trainer.metrics() | self._health
        self._metrics |= self._prefetcher.metrics
        self._metrics["gpu_memory_bytes"] = gpu_memory_bytes(self._trainer.backend.device)
        if self._prefetcher.mean_version is not None:  # after a restart, steps can be newer than the weights
            self._metrics["sample_age_updates"] = max(0, self._published - self._prefetcher.mean_version)
