"""Adding up what roles report, so that no total falls when one of them restarts."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from statistics import pstdev
from typing import Any, NamedTuple

from volery.common.messages import (
    ActorReport,
    EvaluationResult,
    EvaluatorReport,
    GatewayReport,
    Heartbeat,
    LearnerReport,
)
from volery.common.metrics import EpisodeStats, success_rate
from volery.config.regimes.base import SlowPart
from volery.runs.history import Score
from volery.supervisor.workers import Worker

_RATE_SECONDS = 10.0
_INTERVENTION_RATE_STEPS = 1_000
_BUSY_SHARE = 0.75
_WARN_EVERY_SECONDS = 10.0

logger = logging.getLogger(__name__)


class Throughput(NamedTuple):
    steps_per_second: float = 0.0
    updates_per_second: float = 0.0
    slow_part: SlowPart = "actors"


class Counters:
    """The run's totals and latest results, added up from heartbeats."""

    def __init__(self, updates: int, episodes: int, scores: Iterable[Score] = ()) -> None:
        self.updates = self.max_updates = updates
        self.episodes = episodes
        self.bad_steps = self.interventions = self.refusals = self.client_steps = 0
        self._steps_taken = 0
        self._intervention_history = deque([(0, 0)])  # the steps and the interventions so far
        self.info_keys: set[str] = set()
        self.actor_steps = 0  # acknowledged under this supervisor
        self.recent_episodes: deque[EpisodeStats] = deque(maxlen=100)
        self.success_rate: float | None = None
        self.evaluation: EvaluationResult | None = None
        self.scores = list(scores)
        """Of all the run's evaluations, those of earlier starts too."""
        self.learner_metrics: dict[str, float] = {}
        self.seconds: defaultdict[tuple[str, str], float] = defaultdict(float)  # by role and activity
        self.cpu_seconds: defaultdict[str, float] = defaultdict(float)  # by role
        self.weight_lags: dict[int, int] = {}  # by actor
        self._updates_done = 0  # repeated ones included
        self._warned_at = -_WARN_EVERY_SECONDS
        self._history: deque[tuple[float, int, int, dict[tuple[str, str], float]]] = deque()

    def add(self, worker: Worker, previous: Heartbeat[Any] | None, heartbeat: Heartbeat[Any]) -> None:
        for activity, seconds in heartbeat.seconds.items():
            self.seconds[worker.role, activity] += seconds - (previous.seconds.get(activity, 0) if previous else 0)
        if heartbeat.usage:
            earlier = previous.usage.cpu_seconds if previous and previous.usage else 0
            self.cpu_seconds[worker.role] += heartbeat.usage.cpu_seconds - earlier
        for level, message in heartbeat.log_messages[len(previous.log_messages) if previous else 0 :]:
            logger.log(level, "%s", message)
        if actor := actor_report(heartbeat):
            self._add_actor(worker.index, actor, actor_report(previous))
        if isinstance(heartbeat.report, GatewayReport):
            self._add_gateway(heartbeat.report, previous.report if previous else None)
        if isinstance(report := heartbeat.report, LearnerReport):
            self._updates_done += report.updates - previous.report.updates if previous else 0
            self.updates, self.max_updates = report.updates, max(self.max_updates, report.updates)
            self.learner_metrics |= report.metrics
            report = report.evaluator
        if isinstance(report, EvaluatorReport):
            self._add_evaluation(report.latest)

    def rates(self, env_steps: int) -> Throughput:
        """Steps and updates per second over the last ten seconds, and which part limited them."""
        now = time.monotonic()
        self._history.append((now, env_steps, self._updates_done, self.seconds.copy()))
        while len(self._history) > 2 and self._history[1][0] < now - _RATE_SECONDS:
            self._history.popleft()
        then, steps, updates, seconds = self._history[0]
        learner, actors = (
            {key[1]: value - seconds.get(key, 0) for key, value in self.seconds.items() if key[0] == role}
            for role in ("learner", "actor")
        )
        span = max(now - then, 1e-9)
        return Throughput(
            max(0, env_steps - steps) / span,
            (self._updates_done - updates) / span,
            find_slow_part(learner, actors, self.updates > 0),
        )

    @property
    def intervention_rate(self) -> float | None:
        """The share of interventions among the last thousand steps or so."""
        steps, interventions = self._intervention_history[0]
        return (self.interventions - interventions) / (self._steps_taken - steps) if self._steps_taken else None

    def info(self, key: str) -> list[tuple[float, float]]:
        """The mean and last value of this info key, in each recent episode that had it."""
        return [episode.info[key] for episode in self.recent_episodes if key in episode.info]

    def _add_evaluation(self, result: EvaluationResult | None) -> None:
        """A restarted evaluator repeats the latest request, which must not count twice."""
        if result is None or (self.evaluation and self.evaluation.request == result.request):
            return
        self.evaluation = result
        if (mean := result.mean_return) is None:
            message = "a NaN or other invalid value cut %d evaluation episodes short, so the evaluation has no score"
            logger.warning(message, result.faults)
        else:
            spread = pstdev(result.returns), len(result.returns)
            self.scores.append(Score(result.env_steps, result.updates, mean, *spread, result.success_rate))

    def _add_gateway(self, report: GatewayReport, previous: GatewayReport | None) -> None:
        self.client_steps += report.steps - (previous.steps if previous else 0)
        if refusals := report.refusals - (previous.refusals if previous else 0):
            self.refusals += refusals
            self._warn("a client was refused: %s (refusals so far: %d)", report.last_refusal, self.refusals)

    def _add_interventions(self, report: ActorReport, previous: ActorReport | None) -> None:
        self.interventions += report.interventions - (previous.interventions if previous else 0)
        if steps := report.steps - (previous.steps if previous else 0):
            self._steps_taken += steps
            (history := self._intervention_history).append((self._steps_taken, self.interventions))
            while history[1][0] <= self._steps_taken - _INTERVENTION_RATE_STEPS:
                history.popleft()

    def _warn(self, message: str, *arguments: object) -> None:
        if time.monotonic() - self._warned_at >= _WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning(message, *arguments)

    def _add_actor(self, index: int, report: ActorReport, previous: ActorReport | None) -> None:
        self.info_keys.update(report.info_keys)
        self._add_interventions(report, previous)
        self.actor_steps += report.acknowledged - (previous.acknowledged if previous else 0)
        if report.acting_updates is not None and report.acknowledged > (previous.acknowledged if previous else 0):
            self.weight_lags[index] = max(0, self.updates - report.acting_updates)
        if episodes := report.episodes - (previous.episodes if previous else 0):
            self.episodes += episodes
            self.recent_episodes += report.recent_episodes[-episodes:]
            if (rate := success_rate(self.recent_episodes)) is not None or self.success_rate:
                self.success_rate = rate or 0.0
        if bad_steps := report.bad_steps - (previous.bad_steps if previous else 0):
            self.bad_steps += bad_steps
            self._warn("%s. The episode was cut there (bad steps so far: %d).", report.last_bad_step, self.bad_steps)


def actor_report(heartbeat: Heartbeat[Any] | None) -> ActorReport | None:
    """The report of an actor, whether it has a process of its own or is colocated."""
    report = heartbeat.report if heartbeat else None
    return report.actor if isinstance(report, LearnerReport) else report if isinstance(report, ActorReport) else None


def find_slow_part(learner: Mapping[str, float], actors: Mapping[str, float], has_updated: bool) -> SlowPart:
    """From the seconds that each spent working, or waiting for another part.

    It is the learner, unless that waited. A learner that reports no time at all is paused or being restarted.
    """
    total, working = sum(learner.values()), learner.get("working", 0)
    if working > _BUSY_SHARE * total or (total == 0 and has_updated):
        return "learner"
    half_of_actors = sum(actors.values()) / 2
    if learner.get("replay", 0) > (total - working) / 2 or actors.get("replay", 0) > half_of_actors:
        return "replay"
    return "max_lag" if has_updated and actors.get("learner", 0) > half_of_actors else "actors"
