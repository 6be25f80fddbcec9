"""What the evaluator is asked for, and when it starts and leaves."""

import math

from volery.common.messages import EvaluationRequest
from volery.config.schema import Config
from volery.supervisor.crew import Crew


class Evaluations:
    """A *position* is in env steps, or in updates if the run takes no steps."""

    def __init__(self, config: Config, crew: Crew) -> None:
        self.request: EvaluationRequest | None = None
        self._config = config
        self._crew = crew
        self._evaluator = crew.hire("evaluator")
        self._position = 0
        if not config.cluster:  # it starts after the first steps, which then come sooner
            self._evaluator.start_at = math.inf

    def follow(self, position: int) -> None:
        evaluator = self._evaluator
        if position and evaluator.start_at == math.inf:
            evaluator.start_at = 0.0
        if position > self._position:  # its faults do not end a run that is still training
            evaluator.excused, self._position = evaluator.repeats, position

    def ask_if_due(self, position: int) -> None:
        if (every := self._config.eval.every) <= position < self._config.steps:
            self.request = EvaluationRequest(env_steps=position - position % every)

    def ask_for_the_last(self, position: int) -> None:
        self.request = EvaluationRequest(env_steps=position, final=True)

    def end(self) -> None:
        self._crew.dismiss(self._evaluator)
