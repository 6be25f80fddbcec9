"""Why a run is not learning.

A healthy run can have no entropy or only extreme actions too. So those are named only while the return is no better
than the first policy's.
"""

import logging
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from volery.common.metrics import EpisodeStats, position_in
from volery.config.experiment import Experiment
from volery.runs.history import Row, Score, is_number
from volery.runs.status import Diagnosis, Status

_MIN_POSITION, _MIN_UPDATES = 2_000, 10
_SHARE_FOR_SIGNS, _SHARE_FOR_RETURN = 0.25, 0.5
"""How much of a run must be over before each is judged."""
_STANDARD_ERRORS = 2
_VALUE_FACTOR = 3
_MIN_ENTROPY_SHARE, _MIN_ENTROPY_PER_DIMENSION = 0.05, -2.5  # the second is a standard deviation of 0.02
_MIN_EXPLAINED_VARIANCE, _SMOOTHED_ROLLOUTS = 0.1, 5
_MAX_SATURATED_SHARE, _ENOUGH_SUCCESS = 0.8, 0.5

logger = logging.getLogger(__name__)


class Diagnostician:
    """Reads the signs from the scores and the learner's metrics, and warns of each problem once."""

    def __init__(self, experiment: Experiment, earlier_rows: Sequence[Row]) -> None:
        self._experiment, self._algo = experiment, experiment.config.algo
        self._explained: deque[float] = deque(maxlen=_SMOOTHED_ROLLOUTS)
        self._best_explained, self._max_reward, self._warned = -math.inf, 0.0, set[str]()
        for row in earlier_rows:
            self.observe(row)

    def observe(self, metrics: Row) -> None:
        """Call it whenever the learner may have reported."""
        if is_number(reward := metrics.get("max_reward")):
            self._max_reward = max(self._max_reward, reward)
        if is_number(explained := metrics.get("explained_variance")) and explained not in self._explained:
            self._explained.append(explained)
            self._best_explained = max(self._best_explained, fmean(max(each, 0) for each in self._explained))

    def diagnose(
        self, status: Status, metrics: Mapping[str, float], scores: Sequence[Score], episodes: Sequence[EpisodeStats]
    ) -> tuple[Diagnosis, ...]:
        if status.position < _MIN_POSITION or status.updates < _MIN_UPDATES:
            return ()
        share, flat = 1 if status.stop_rule else status.position / status.steps, self._flat_return(scores)
        found = dict(self._exploding_values(metrics, episodes))
        if flat:  # which may be old news, so the evaluation's own position counts
            evaluated = share * position_in(status.unit, scores[-1].env_steps, scores[-1].updates) / status.position
            if evaluated >= _SHARE_FOR_SIGNS:
                found |= {**dict(self._collapsed_entropy(metrics)), **dict(self._saturated_actions(metrics))}
            if evaluated >= _SHARE_FOR_RETURN:
                found["no_improvement"] = flat
        if share >= _SHARE_FOR_RETURN and (status.success_rate or 0) < _ENOUGH_SUCCESS:
            found |= dict(self._useless_critic(episodes))
        for problem in found.keys() - self._warned:
            logger.warning("it may not be learning: %s", found[problem])
        self._warned |= found.keys()
        return tuple(Diagnosis(problem=problem, message=message) for problem, message in found.items())

    def _flat_return(self, scores: Sequence[Score]) -> str | None:
        """The last two scores count, as a healthy run has dips. A trained first policy need only be kept up with."""
        if not scores or scores[0].updates or not (latest := [score for score in scores if score.updates][-2:]):
            return None
        first, errors = scores[0], -_STANDARD_ERRORS if self._experiment.config.init_from else _STANDARD_ERRORS
        for score in latest:
            margin = errors * math.sqrt(first.std**2 / first.episodes + score.std**2 / score.episodes)
            if score.mean > first.mean + margin or (errors < 0 and score.mean == first.mean):
                return None
        return (
            f"the return, {latest[-1].mean:.4g}, is no better than the first policy's, {first.mean:.4g}. "
            "See with `volery check` that random actions find a reward. "
            f"Then try more --steps, or another {self._flag('learning_rate')}."
        )

    def _exploding_values(
        self, metrics: Mapping[str, float], episodes: Sequence[EpisodeStats]
    ) -> Iterator[tuple[str, str]]:
        """Imitation's values are of a learned reward, which has no known limit."""
        if "q_value" not in metrics or "learned_reward" in metrics or self._experiment.needs.demonstrations:
            return
        bonus = abs(metrics.get("temperature", 0) * metrics.get("entropy", 0))
        longest = max((each.length for each in episodes), default=math.inf)
        horizon = 1 / (1 - self._algo.discount) if self._algo.discount < 1 else longest
        limit = max([(self._max_reward + bonus) * horizon, *(abs(each.total_reward) for each in episodes)])
        if abs(value := metrics["q_value"]) > _VALUE_FACTOR * limit + 1:
            fixes = f"a lower {self._flag('critic_learning_rate', 'learning_rate')} or {self._flag('updates_per_step')}"
            seen = f"the predicted values have exploded to {value:.3g}, though the rewards allow only ±{limit:.3g}."
            yield "exploding_values", f"{seen} Try --algo.layer-norm, or {fixes}."

    def _collapsed_entropy(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        action = self._experiment.spec.action
        if action.discrete:
            lowest = _MIN_ENTROPY_SHARE * sum(map(math.log, action.choices))
        else:
            lowest = _MIN_ENTROPY_PER_DIMENSION * action.size
        if (entropy := metrics.get("entropy", math.inf)) < lowest:
            seen = f"the policy has stopped exploring: its entropy has collapsed to {entropy:.2g}."
            fixes = (
                f"a higher {self._flag('entropy_weight', 'target_entropy')}, or a lower {self._flag('learning_rate')}"
            )
            yield "collapsed_entropy", f"{seen} Try {fixes}."

    def _saturated_actions(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        if (share := metrics.get("saturated_actions", 0)) > _MAX_SATURATED_SHARE:
            seen = f"{share:.0%} of the actions are at their bounds."
            yield "saturated_actions", f"{seen} Check the action space, or try a lower {self._flag('learning_rate')}."

    def _useless_critic(self, episodes: Sequence[EpisodeStats]) -> Iterator[tuple[str, str]]:
        """The best so far counts, as the returns of a solved task may have no variance left to explain."""
        has_sequences = any(each.length > 1 for each in episodes)
        if has_sequences and self._explained and self._best_explained < _MIN_EXPLAINED_VARIANCE:
            seen = "the critic explains none of the variance of the returns."
            yield "useless_critic", f"{seen} See that the observation shows the state, or raise --algo.round-steps."

    def _flag(self, *names: str) -> str:
        """The first of these settings that the algorithm has. Any of its learning rates will do for `learning_rate`."""
        known = [name for name, field in type(self._algo).model_fields.items() if not field.exclude]
        name = next((name for name in (*names, "policy_learning_rate") if name in known), names[0])
        return f"--algo.{name.replace('_', '-')}"
