"""The learner: does the updates that are due, and publishes the weights."""

from collections.abc import Callable
from dataclasses import replace

from volery.common.agent import Weights
from volery.common.board import Board
from volery.common.messages import PLAN_KEY, LearnerReport, Plan, weights_key
from volery.common.pacing import Pacing
from volery.common.roles import Finished, Waiting
from volery.learner.backend.hardware import gpu_memory_bytes
from volery.learner.feed import Feed
from volery.learner.trainer import Trainer

_PUBLICATIONS_PER_LAG = 2  # so that actors refill the allowance before the learner has used it up


class Learner:
    def __init__(
        self,
        incarnation: int,
        trainer: Trainer,
        feed: Feed,
        pacing: Pacing,
        board: Board,
        save_checkpoint: Callable[[str], None],
    ) -> None:
        self._incarnation = incarnation
        self._trainer = trainer
        self._feed = feed
        self._pacing = pacing
        self._board = board
        self._save_checkpoint = save_checkpoint
        self._publish_every = max(1, pacing.max_lag // _PUBLICATIONS_PER_LAG)
        self._checkpoint: tuple[str, int] | None = None
        self._starved_at: int | None = None
        self._env_steps, self._first_update = 0, trainer.updates
        self._publish()

    def step(self) -> Waiting | None:
        plan = self._board.watch(PLAN_KEY, Plan)
        if plan is None or plan.learner < self._incarnation:
            return Waiting("supervisor")
        if plan.learner > self._incarnation:
            raise Finished
        self._env_steps = plan.env_steps
        if plan.warmup_steps != self._pacing.warmup_steps:
            self._pacing = replace(self._pacing, warmup_steps=plan.warmup_steps)
        if plan.checkpoint and (self._checkpoint is None or self._checkpoint[0] != plan.checkpoint):
            self._save_checkpoint(plan.checkpoint)
            self._checkpoint = plan.checkpoint, self._trainer.updates
            self._board.urgent = True

        due = self._pacing.updates_due(plan.env_steps) - self._trainer.updates
        if due > 0 and not plan.halted:
            return self._update(plan, due)
        blocks_actors = plan.env_steps >= self._pacing.steps_allowed(self._published)
        if self._published < self._trainer.updates and (blocks_actors or plan.halted):
            self._publish()
        return Waiting("supervisor" if plan.halted else "actors")

    def report(self) -> LearnerReport:
        return LearnerReport(
            progress=self._trainer.updates + self._env_steps,  # during the warm-up, following the run is all it can do
            updates=self._trainer.updates,
            has_updated=self._trainer.updates > self._first_update,
            published=self._published,
            starved_at=self._starved_at,
            checkpoint=self._checkpoint,
            metrics=self._metrics,
        )

    def close(self) -> None:
        pass

    def _update(self, plan: Plan, due: int) -> Waiting | None:
        progress = self._trainer.updates / self._pacing.total_updates
        batch = self._feed.take(due, progress, plan.shards)
        if isinstance(batch, Waiting):
            if self._feed.source.starved and batch.until is None:
                self._starved_at = plan.env_steps
            return batch
        self._starved_at = None
        if batch is None:
            self._trainer.updates += 1
        else:
            self._feed.give_back(self._trainer.update(batch, progress))
        if self._trainer.updates - self._published >= self._publish_every:
            self._publish()
        return None

    def _publish(self) -> None:
        weights = Weights((self._incarnation, self._trainer.updates), self._trainer.policy_weights())
        self._board.post(weights_key(self._incarnation), weights.encode())
        self._published, self._metrics = weights.updates, self._trainer.metrics()
        self._metrics["gpu_memory_bytes"] = gpu_memory_bytes(self._trainer.backend.device)
        if self._feed.mean_version is not None:  # after a restart, steps can be newer than the weights
            self._metrics["sample_age_updates"] = max(0, weights.updates - self._feed.mean_version)
