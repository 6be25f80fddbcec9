"""The evaluator: scores the published weights, in an environment of its own."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Protocol

from volery.actors.outcome import Envs
from volery.actors.trial import Trial
from volery.common.agent import Weights
from volery.common.board import Board
from volery.common.episode import success_rate
from volery.common.messages import PLAN_KEY, Evaluation, EvaluationRequest, EvaluatorReport, Grant, Plan, grant_key
from volery.common.roles import Finished, Waiting

TEST_SEED = 0
"""Of the first episode of every run's closing evaluation, and of `volery eval`."""
VALIDATION_SEED = 1_000_000_000
"""The same for the other evaluations, which choose the best policy."""


class BestPolicy(Protocol):
    def read(self) -> Weights | None: ...

    def write(self, weights: Weights, mean_return: float | None) -> None: ...


class Evaluator:
    """Takes the newest request with the newest weights, so it skips ahead when it falls behind. Nobody waits for it."""

    def __init__(
        self, incarnation: int, envs: Envs, new_trial: Callable[[Weights, int], Trial], best: BestPolicy, board: Board
    ) -> None:
        self._incarnation = incarnation
        self._envs = envs
        self._new_trial = new_trial
        self._best = best
        self._best_return: float | None = None
        self._board = board
        self._running: tuple[EvaluationRequest, Iterator[Evaluation | None]] | None = None
        self._latest: Evaluation | None = None
        self._caught_up = False

    def step(self) -> Waiting | None:
        plan = self._board.watch(PLAN_KEY, Plan)
        if (grant := self._board.watch(grant_key(self._incarnation), Grant)) and grant.dismissed:
            raise Finished
        if plan is None:
            return Waiting("supervisor")
        request = plan.evaluation
        if self._running and request and request.final and not self._running[0].final:
            self._running = None
        if self._running:
            if result := next(self._running[1]):
                self._running, self._latest, self._board.urgent = None, result, True
            return None
        if request is None or (self._latest and self._latest.request == request):
            self._caught_up = True
        elif plan.weights and (weights := Weights.fetch(self._board, plan.weights)):
            self._running = request, self._evaluate(request, weights, plan.env_steps)
            return None
        return Waiting("learner")

    def report(self) -> EvaluatorReport:
        return EvaluatorReport(progress=int(self._caught_up or self._latest is not None), latest=self._latest)

    def close(self) -> None:
        self._envs.close()

    def _evaluate(self, request: EvaluationRequest, weights: Weights, env_steps: int) -> Iterator[Evaluation | None]:
        """Yields None after each step, and the result at the end."""
        if self._best_return is None and (stored := self._best.read()):
            # Scored again, as the environment or the evaluation's settings may have changed since.
            yield from _played(trial := self._new_trial(stored, VALIDATION_SEED))
            self._best_return = -math.inf
            self._keep_if_best(stored, trial)
        if self._best_return is not None or not request.final:
            yield from _played(trial := self._new_trial(weights, VALIDATION_SEED))
            self._keep_if_best(weights, trial)
        if request.final:
            yield from _played(trial := self._new_trial(weights, TEST_SEED))
            if self._best_return is None and not trial.faults:
                self._best.write(weights, None)
        yield Evaluation(
            request=request,
            env_steps=env_steps,
            updates=weights.updates,
            returns=tuple(trial.returns),
            lengths=tuple(trial.lengths),
            success_rate=None if trial.faults else success_rate(trial.episodes),
            faults=len(trial.faults),
            cut_off=trial.cut_off,
        )

    def _keep_if_best(self, weights: Weights, trial: Trial) -> None:
        if trial.faults:  # where rewards are negative, wrecking the simulator would score well
            return
        if self._best_return is None or fmean(trial.returns) > self._best_return:
            self._best_return = fmean(trial.returns)
            self._best.write(weights, self._best_return)


def _played(trial: Trial) -> Iterator[None]:
    while not trial.finished:
        trial.step()
        yield
