"""The evaluator: scores the published weights with deterministic actions, in environments of its own."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

import numpy as np

from volery.actors.episodes import EpisodeTracker
from volery.actors.step_result import BatchedEnvs, StepResult
from volery.common.agent import Controller, Explore, Weights
from volery.common.chunk import select_rows
from volery.common.messages import (
    CONTROL_KEY,
    ControlState,
    EvaluationRequest,
    EvaluationResult,
    EvaluatorReport,
    StepQuota,
    quota_key,
)
from volery.common.metrics import EpisodeStats, success_rate
from volery.common.pictures import contact_sheet
from volery.common.roles import RoleFinished, Waiting, seeded_rng
from volery.common.spec import Array, ArraySpec, random_actions
from volery.common.store import StoreClient

TEST_SEED = 0
"""The seed of the first episode of a run's final evaluation, and of `volery eval`."""
VALIDATION_SEED = 1_000_000_000
"""The seed of the first episode of the periodic evaluations, which choose the best policy."""
_SHOWN_EPISODES, _EPISODES_PER_ROW = 16, 4


@dataclass(frozen=True)
class EvaluationSettings:
    """How evaluation episodes are played."""

    env_id: str
    action: ArraySpec
    max_steps: int
    epsilon: float = 0.0
    has_default_limit: bool = False
    """True if neither the environment nor the user chose `max_steps`. Episodes cut off there are then counted."""
    images: tuple[str, ...] = ()
    """The columns whose last frames are kept."""
    agents: int = 1
    """The rows that each environment has in a batch."""
    exploring_at: int | None = None
    """If set, actions are sampled as they were in training after this many env steps."""


class Evaluation:
    """A fixed number of episodes, played in waves of one for each env, so that short ones are not favoured.

    Episode i starts from the seed `seed + i`.
    """

    def __init__(
        self, settings: EvaluationSettings, envs: BatchedEnvs, agent: Controller, episodes: int, seed: int
    ) -> None:
        self.episodes = [EpisodeStats(0.0, 0, {})] * episodes
        self.faults: list[str] = []
        """A message for each episode that an invalid step cut short. Such an episode's return is not a score."""
        self.cut_off = 0
        self.last_frames: dict[int, list[Array]] = {}
        """For the first episodes, the final frame of each of the settings' `images`."""
        self._settings = settings
        self._envs, self._count = envs, envs.count // settings.agents
        self._agent = agent
        self._seed = seed
        self._started = 0
        self._result: StepResult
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
        if is_playing := bool(self._playing):
            self._result = self._envs.step(self._actions())
        else:
            wave = range(self._started, self._started + self._count)
            self._started = wave.stop
            self._playing = {env: episode for env, episode in enumerate(wave) if episode < len(self.episodes)}
            self._episodes = EpisodeTracker(f"evaluation: {self._settings.env_id}", self._count)
            self._rng = seeded_rng(self._seed + wave.start, "evaluation")  # not the env's own stream
            self._result = self._envs.reset([self._seed + episode for episode in wave])
        result = self._result.per_env or self._result
        valid, ended = result.stepped if is_playing else result.is_first, self._episodes.add(result)
        for env in np.flatnonzero(self._episodes.lengths[: len(self.episodes)] >= self._settings.max_steps).tolist():
            ended.append((env, self._episodes.end(env)))
            self.cut_off += self._settings.has_default_limit and env in self._playing
        for env, episode in ended:
            if (number := self._playing.pop(env, None)) is not None:
                self.episodes[number] = episode
                if self._settings.images and number < _SHOWN_EPISODES:
                    self.last_frames[number] = [result.final_obs[x][env].copy() for x in self._settings.images]
        for env in np.flatnonzero(~valid).tolist() if result.problems else ():
            if self._playing.pop(env, None) is not None:
                self.faults.append(str(self._episodes.last_bad_step))

    def _actions(self) -> Array:
        explore = None if (steps := self._settings.exploring_at) is None else Explore(self._rng, steps, 0)
        actions = self._agent.act(self._result.obs, self._result.is_first, explore)
        if self._settings.epsilon:
            random = self._rng.random(len(actions)) < self._settings.epsilon
            actions[random] = random_actions(self._settings.action, select_rows(self._result.obs, random), self._rng)
        return actions


LatestWeights = Callable[[ControlState], tuple[Weights, int] | None]
"""Returns the newest weights and the run's env steps, or None if an evaluation has to wait."""


class StoredPolicy(Protocol):
    """Where some weights are stored, such as those with the best evaluation score."""

    def read(self) -> Weights | None: ...

    def write(self, weights: Weights, mean_return: float | None) -> None: ...


Film = Callable[[EvaluationRequest, Weights], Iterator[None]]
"""Records a video if one is wanted, and yields after each step."""


class Evaluator:
    """The role that runs evaluations. No other role waits for it.

    It takes the newest request with the newest weights, so it skips evaluations when it falls behind.
    """

    def __init__(
        self,
        incarnation: int,
        envs: BatchedEnvs,
        new_evaluation: Callable[[Weights, int], Evaluation],
        best: StoredPolicy,
        store: StoreClient,
        latest_weights: LatestWeights,
        save_images: Callable[[bytes], None] = lambda _: None,
        first_weights: Callable[[], Weights | None] = lambda: None,
        film: Film = lambda *_: iter(()),
    ) -> None:
        self._save_images, self._first_weights, self._film = save_images, first_weights, film
        self._latest_weights = latest_weights
        self._incarnation = incarnation
        self._envs = envs
        self._new_evaluation = new_evaluation
        self._best = best
        self._best_return: float | None = None
        self._store = store
        self._running: tuple[EvaluationRequest, Iterator[EvaluationResult | None]] | None = None
        self._latest: EvaluationResult | None = None
        self._caught_up = False

    def step(self) -> Waiting | None:
        control = self._store.watch(CONTROL_KEY, ControlState)
        if (quota := self._store.watch(quota_key(self._incarnation), StepQuota)) and quota.stop_requested:
            raise RoleFinished
        if control is None:
            return Waiting("supervisor")
        request = control.evaluation
        if self._running and request and request.final and not self._running[0].final:
            self._running = None
        if self._running:
            if result := next(self._running[1]):
                self._running, self._latest, self._store.needs_sync = None, result, True
            return None
        if request is None or (self._latest and self._latest.request == request):
            self._caught_up = True
        elif latest := self._weights_for(request, control):
            self._running = request, self._evaluate(request, *latest)
            return None
        return Waiting("learner")

    def report(self) -> EvaluatorReport:
        return EvaluatorReport(progress=int(self._caught_up or self._latest is not None), latest=self._latest)

    def close(self) -> None:
        self._envs.close()

    def _weights_for(self, request: EvaluationRequest, control: ControlState) -> tuple[Weights, int] | None:
        if request.is_first and (first := self._first_weights()):
            return first, 0
        return self._latest_weights(control)

    def _evaluate(
        self, request: EvaluationRequest, weights: Weights, env_steps: int
    ) -> Iterator[EvaluationResult | None]:
        """Yields None after each step, and the result at the end."""
        if request.is_first:  # which is no candidate, or an untrained policy would win every tie
            yield from play(evaluation := self._new_evaluation(weights, VALIDATION_SEED))
        elif self._best_return is None and (stored := self._best.read()):
            # Scored again, as the environment or the evaluation's settings may have changed since.
            yield from play(evaluation := self._new_evaluation(stored, VALIDATION_SEED))
            self._best_return = -math.inf
            self._keep_if_best(stored, evaluation)
        if not request.is_first and (self._best_return is not None or not request.final):
            yield from play(evaluation := self._new_evaluation(weights, VALIDATION_SEED))
            self._keep_if_best(weights, evaluation)
        if request.final:
            yield from play(evaluation := self._new_evaluation(weights, TEST_SEED))
            if self._best_return is None and not evaluation.faults:
                self._best.write(weights, None)
        if frames := [frame for _, last in sorted(evaluation.last_frames.items()) for frame in last]:
            self._save_images(contact_sheet(frames, _EPISODES_PER_ROW * len(frames) // len(evaluation.last_frames)))
        yield from self._film(request, weights)
        yield EvaluationResult(
            request=request,
            env_steps=env_steps,
            updates=weights.updates,
            returns=tuple(evaluation.returns),
            lengths=tuple(evaluation.lengths),
            success_rate=None if evaluation.faults else success_rate(evaluation.episodes),
            faults=len(evaluation.faults),
            cut_off=evaluation.cut_off,
        )

    def _keep_if_best(self, weights: Weights, evaluation: Evaluation) -> None:
        if evaluation.faults:  # where rewards are negative, crashing the simulator would score well
            return
        if self._best_return is None or fmean(evaluation.returns) > self._best_return:
            self._best_return = fmean(evaluation.returns)
            self._best.write(weights, self._best_return)


def published_weights(store: StoreClient, control: ControlState) -> tuple[Weights, int] | None:
    weights = Weights.fetch(store, control.weights) if control.weights else None
    return (weights, control.env_steps) if weights else None


def play(evaluation: Evaluation) -> Iterator[None]:
    while not evaluation.finished:
        evaluation.step()
        yield
