"""Scoring a policy with deterministic actions, in environments of its own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from volery.actors.episodes import Episodes
from volery.actors.rows import select
from volery.actors.vector import Envs, Outcome
from volery.common.agent import Agent, Weights
from volery.common.board import Board
from volery.common.masks import random_actions
from volery.common.messages import (
    PLAN_KEY,
    Episode,
    Evaluation,
    EvaluationRequest,
    EvaluatorReport,
    Grant,
    Plan,
    grant_key,
    success_rate,
)
from volery.common.roles import Finished, Waiting
from volery.common.spec import Array, Field


@dataclass(frozen=True)
class Rules:
    """How evaluation episodes are played."""

    env_id: str
    action: Field
    max_steps: int
    epsilon: float = 0.0


class Trial:
    """A fixed number of episodes, played in waves of one for each env, so that short ones are not favoured.

    Episode i starts from the seed `seed + i`.
    """

    def __init__(self, rules: Rules, envs: Envs, agent: Agent, episodes: int, seed: int) -> None:
        self.episodes = [Episode(0.0, 0, {})] * episodes
        self.faults: list[str] = []
        """For each episode that a bad number cut short, whose return is therefore no score."""
        self._rules = rules
        self._envs = envs
        self._agent = agent
        self._seed = seed
        self._started = 0
        self._outcome: Outcome
        self._playing: dict[int, int] = {}  # env: episode

    @property
    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self.episodes]

    @property
    def lengths(self) -> list[int]:
        return [episode.length for episode in self.episodes]

    @property
    def finished(self) -> bool:
        return self._started >= len(self.episodes) and not self._playing

    def step(self) -> None:
        if self._playing:
            self._outcome = self._envs.step(self._actions())
        else:
            wave = range(self._started, self._started + self._envs.count)
            self._started = wave.stop
            self._playing = {env: episode for env, episode in enumerate(wave) if episode < len(self.episodes)}
            self._episodes = Episodes(f"evaluation: {self._rules.env_id}", self._envs.count)
            self._rng = np.random.default_rng(self._seed + wave.start)
            self._outcome = self._envs.reset([self._seed + episode for episode in wave])
        over = self._episodes.add(self._outcome)
        for env in np.flatnonzero(self._episodes.lengths >= self._rules.max_steps).tolist():
            over.append((env, self._episodes.end(env)))
        for env, episode in over:
            if (number := self._playing.pop(env, None)) is not None:
                self.episodes[number] = episode
                if self._outcome.problems and not self._outcome.stepped[env]:
                    self.faults.append(str(self._episodes.last_bad_step))

    def _actions(self) -> Array:
        actions = self._agent.act(self._outcome.obs, self._outcome.began, None)
        if self._rules.epsilon:
            random = self._rng.random(len(actions)) < self._rules.epsilon
            actions[random] = random_actions(self._rules.action, select(self._outcome.obs, random), self._rng)
        return actions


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
