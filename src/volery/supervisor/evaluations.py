"""When a run is evaluated, the scores so far, and the rules that end a run by them."""

import math
from collections.abc import Iterator

from volery.common.messages import EvaluationRequest, EvaluationResult
from volery.config.regimes import Regime
from volery.config.schema import Config
from volery.config.stop import StopConfig
from volery.runs.history import Score
from volery.supervisor.workers import WorkerPool


class EvaluationScheduler:
    """Decides when the evaluator starts, evaluates and stops. A `position` is in the unit of --steps."""

    def __init__(self, config: Config, regime: Regime, pool: WorkerPool, evaluated_at: int | None) -> None:
        """`evaluated_at` is the position of the run's latest score. Without one, its first policy is evaluated."""
        self.request = EvaluationRequest(env_steps=0) if evaluated_at is None else None
        self._config, self._regime = config, regime
        self._pool = pool
        self._evaluator = None if config.actors.colocate else pool.add("evaluator")
        self._position, self._evaluated_at = 0, evaluated_at or 0
        if self._evaluator and not config.cluster:  # it starts after the first steps, which then come sooner
            self._evaluator.start_at = math.inf

    def advance(self, position: int, is_under_way: bool) -> None:
        if (evaluator := self._evaluator) is None:
            return
        if (position or is_under_way) and evaluator.start_at == math.inf:
            evaluator.start_at = 0.0
        if position > self._position:  # its faults do not end a run that is still training
            evaluator.excused_failures, self._position = evaluator.consecutive_failures, position

    def is_at_first(self, latest: EvaluationResult | None) -> bool:
        """Later requests wait for the first policy's score, as they would replace its request."""
        return bool(self.request and self.request.is_first and latest is None)

    def request_if_due(self, position: int) -> None:
        due = self._regime.latest_evaluation_due(position, self._config.eval.every)
        if self._evaluated_at < due and position < self._config.steps:
            self.request = EvaluationRequest(env_steps=due)

    def request_final(self, position: int) -> None:
        self.request = EvaluationRequest(env_steps=position, final=True)

    def stop(self) -> None:
        if self._evaluator:
            self._pool.request_stop(self._evaluator)


def latest_position(scores: list[Score], regime: Regime) -> int | None:
    return regime.position(scores[-1].env_steps, scores[-1].updates) if scores else None


def rules_met(stop: StopConfig, scores: list[Score]) -> Iterator[str]:
    """Yields the settings by which the latest score ends the run. Weights count once, and untrained ones never."""
    if not (trained := list({score.updates: score for score in scores if score.updates}.values())):
        return
    latest, best = trained[-1], max(range(len(trained)), key=lambda index: trained[index].mean)
    reached = {"return": latest.mean, "success_rate": latest.success_rate, "patience": len(trained) - 1 - best}
    for name, value in reached.items():
        if value is not None and value >= stop.rules.get(name, math.inf):
            yield f"stop.{name}"
