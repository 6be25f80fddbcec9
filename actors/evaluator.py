"""The evaluator: scores the published weights, in environments of its own."""

from collections.abc import Callable

from volery.actors.outcome import Envs
from volery.actors.trial import Trial
from volery.common.agent import Weights
from volery.common.board import Board
from volery.common.episode import success_rate
from volery.common.messages import PLAN_KEY, Evaluation, EvaluationRequest, EvaluatorReport, Grant, Plan, grant_key
from volery.common.roles import Finished, Waiting


class Evaluator:
    """Takes the newest request with the newest weights, so it skips ahead when it falls behind. Nobody waits for it."""

    def __init__(
        self,
        incarnation: int,
        envs: Envs,
        new_trial: Callable[[Weights], Trial],
        on_result: Callable[[Weights, Evaluation], None],
        board: Board,
    ) -> None:
        self._incarnation = incarnation
        self._envs = envs
        self._new_trial = new_trial
        self._on_result = on_result
        self._board = board
        self._running: tuple[EvaluationRequest, Weights, Trial] | None = None
        self._latest: Evaluation | None = None
        self._began_at = 0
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
            self._play(*self._running)
            return None
        if request is None or (self._latest and self._latest.request == request):
            self._caught_up = True
        elif plan.weights and (weights := Weights.fetch(self._board, plan.weights)):
            self._running, self._began_at = (request, weights, self._new_trial(weights)), plan.env_steps
            return None
        return Waiting("learner")

    def report(self) -> EvaluatorReport:
        return EvaluatorReport(progress=int(self._caught_up or self._latest is not None), latest=self._latest)

    def close(self) -> None:
        self._envs.close()

    def _play(self, request: EvaluationRequest, weights: Weights, trial: Trial) -> None:
        trial.step()
        if trial.finished:
            self._running = None
            self._latest = Evaluation(
                request=request,
                env_steps=self._began_at,
                updates=weights.updates,
                returns=tuple(trial.returns),
                lengths=tuple(trial.lengths),
                success_rate=success_rate(trial.episodes),
                faults=len(trial.faults),
            )
            self._on_result(weights, self._latest)
            self._board.urgent = True
