"""The colocated role: the learner, an actor and the evaluator, which take turns in one process."""

from collections.abc import Callable

from volery.actors.actor import FLUSH_SECONDS
from volery.actors.env_attributes import EnvAttributes
from volery.actors.evaluator import Evaluator, LatestWeights
from volery.colocated.collector import Collector
from volery.colocated.experience import Experience
from volery.common.agent import Weights
from volery.common.messages import CONTROL_KEY, ControlState, LearnerReport, StepQuota, quota_key
from volery.common.roles import Clock, RoleFinished, Waiting
from volery.common.store import StoreClient
from volery.config.regimes import Regime
from volery.learner.learner import Learner
from volery.learner.trainer import Trainer


class ColocatedLearner:
    """Does the updates that are due, and collects when there are none.

    It keeps the regime's pace by its own count of steps, so the supervisor is in no step's path.
    """

    def __init__(
        self,
        incarnation: int,
        trainer: Trainer,
        learner: Learner,
        collector: Collector,
        experience: Experience,
        regime: Regime,
        store: StoreClient,
        clock: Clock,
        attributes: EnvAttributes,
    ) -> None:
        self._incarnation, self._attributes = incarnation, attributes
        self._trainer, self._learner = trainer, learner
        self._collector, self._experience = collector, experience
        self._regime, self._store, self._clock = regime, store, clock
        self._evaluator: Evaluator | None = None
        self._shared_episode_steps: int | None = None
        self._first_step: int | None = None
        self._calls_left, self._began_at = 0, 0.0  # of the trajectory under way
        self._steps_at_checkpoint = 0

    def add_evaluator(self, build: Callable[[LatestWeights], Evaluator], shared_episode_steps: int | None) -> None:
        """If evaluation uses the training environments, `shared_episode_steps` is the longest that an episode lasts."""
        self._evaluator, self._shared_episode_steps = build(self._weights_to_evaluate), shared_episode_steps

    def step(self) -> Waiting | None:
        control = self._store.watch(CONTROL_KEY, ControlState)
        quota = self._store.watch(quota_key(self._incarnation), StepQuota)
        if control is None or quota is None or control.learner < self._incarnation:
            return Waiting("supervisor")
        self._attributes.follow(control.env_change)
        delivering = self._experience.deliver(control.shards)
        if quota.stop_now or (quota.stop_requested and not delivering):
            raise RoleFinished
        if quota.stop_requested:
            return delivering
        if self._first_step is None:
            if quota.first_step is None:
                return Waiting("supervisor")
            if loading := self._experience.load(control.shards):
                return loading
            self._first_step = quota.first_step
        if self._calls_left:
            self._collect(control, quota)
            return None

        checkpoint = self._learner.checkpoint
        waiting = self._learner.work(control, self._env_steps)
        if self._learner.checkpoint != checkpoint:
            self._steps_at_checkpoint = self._experience.steps
        if waiting is None:
            return None
        self._learner.publish()
        if self._evaluator and self._evaluator.step() is None:
            if self._shared_episode_steps:
                self._collector.interrupt()
            return None
        if control.halted or self._attributes.result.error or self._env_steps >= self._regime.total_steps:
            return delivering or Waiting("supervisor")
        allowed = self._regime.with_warmup(control.warmup_steps).steps_allowed(self._trainer.updates) - self._env_steps
        self._calls_left, self._began_at = self._experience.vector_steps_wanted(allowed), self._clock()
        return None if self._calls_left else delivering

    def report(self) -> LearnerReport:
        report, acknowledged = self._learner.report(), self._experience.acknowledged
        changes = {
            "actor": self._collector.episodes.report(acknowledged, None, self._attributes.result),
            "evaluator": self._evaluator and self._evaluator.report(),
            # A checkpoint may be committed only when the steps behind its updates are stored.
            "checkpoint": report.checkpoint if acknowledged >= self._steps_at_checkpoint else None,
        }
        return report.model_copy(update=changes)

    def close(self) -> None:
        try:
            self._collector.envs.close()
        finally:
            if self._evaluator and not self._shared_episode_steps:
                self._evaluator.close()

    @property
    def _env_steps(self) -> int:
        return (self._first_step or 0) + self._experience.steps

    def _collect(self, control: ControlState, quota: StepQuota) -> None:
        untaken = self._collector.untaken_steps
        self._collector.step(self._env_steps + untaken, self._experience.steps + untaken < quota.random_steps)
        self._calls_left -= 1
        if not self._calls_left or control.halted or self._clock() - self._began_at >= FLUSH_SECONDS:
            remaining, self._calls_left = self._regime.total_steps - self._env_steps, 0
            self._experience.add(self._collector.take(), remaining, self._trainer.updates)

    def _weights_to_evaluate(self, control: ControlState) -> tuple[Weights, int] | None:
        """Evaluation ends the training episodes, so it waits until they have had the time to finish.

        Otherwise frequent evaluations would keep training from ever seeing the end of an episode.
        """
        collector, is_final = self._collector, bool(control.evaluation and control.evaluation.final)
        has_had_time = collector.has_ended.all() or collector.calls_since_reset >= (self._shared_episode_steps or 0)
        if not (is_final or has_had_time or not self._regime.collects_steps):
            return None
        weights = Weights((self._incarnation, self._trainer.updates), self._trainer.policy_weights())
        return weights, self._env_steps
