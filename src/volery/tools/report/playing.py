"""The scores that a report measures itself: of each run on shared episodes, and of baselines."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from volery.actors.evaluator import TEST_SEED
from volery.common.agent import Explore
from volery.common.errors import RunFailed, UserError, summarize_error
from volery.common.roles import seeded_rng
from volery.common.spec import Array, Columns, Spec, as_array, random_actions
from volery.common.user_code import import_object
from volery.runtime.simulator import building_once
from volery.tools.evaluate import Scores, evaluate
from volery.tools.players import Player, open_player
from volery.tools.report.records import ReportedRun
from volery.tools.report.scores import BaselineScore
from volery.tools.report.settings import grouped, task_differences

RANDOM = "random"


def scored_again(run: ReportedRun, episodes: int, trust_code: bool) -> ReportedRun:
    """The run folder is left as it is."""
    if run.state != "finished":
        return replace(run, settings=run.settings | {"eval.episodes": episodes})
    with _playing(run, trust_code) as player:
        scores = evaluate(player, episodes, TEST_SEED)
    row = {"eval_episodes": episodes, "eval_bad_episodes": len(scores.faults), "eval_cut_episodes": scores.cut_episodes}
    score = {} if scores.mean_return is None else {"eval_return": scores.mean_return}
    return replace(run, settings=run.settings | {"eval.episodes": episodes}, new_evaluation=row | score)


def find_baselines(names: Sequence[str]) -> dict[str, Any]:
    found = {name: None if name.lower() == RANDOM else import_object(name) for name in names}
    if wrong := [name for name, each in found.items() if each is not None and not callable(each)]:
        raise UserError(
            f"the baseline {wrong[0]} must be a function from an observation to an action, or a class of one."
        )
    return found


def baseline_scores(
    baselines: dict[str, Any], runs: Sequence[ReportedRun], trust_code: bool
) -> Iterator[BaselineScore]:
    """Each plays the final evaluation of one run in each environment."""
    for env, same in grouped(runs, lambda run: run.env).items() if baselines else ():
        run = max(same, key=lambda run: run.state == "finished")
        marks = (f"it plays the task of {run.name}",) * bool(
            set(task_differences(same)) - {"steps", "init_from", "demos"}
        )
        with _playing(run, trust_code) as player:
            for name, own in baselines.items():
                spec, settings = player.spec.raw, replace(player.settings, epsilon=0.0, images=())
                agent = _RandomController(spec) if own is None else _UserController(name, own, spec)
                baseline = replace(player, agent=agent, spec=spec, settings=settings, translator=None)
                scores = evaluate(baseline, int(run.settings.get("eval.episodes", 0)), TEST_SEED)
                yield BaselineScore(env, name, scores.mean_return, marks + _marks(scores))


def _marks(scores: Scores) -> tuple[str, ...]:
    cut = f"{scores.cut_episodes} episodes had not ended when cut off at the default step limit"
    return *scores.faults[:1], *[cut] * bool(scores.cut_episodes)


@contextlib.contextmanager
def _playing(run: ReportedRun, trust_code: bool) -> Iterator[Player]:
    try:
        with contextlib.redirect_stdout(sys.stderr), building_once(for_training=False):
            yield open_player(run.path, trust_code=trust_code)
    except (UserError, RunFailed) as error:
        raise type(error)(f"in the run {run.name}: {error}") from error


class _RandomController:
    def __init__(self, spec: Spec) -> None:
        self._action, self._rng = spec.action, seeded_rng(TEST_SEED, RANDOM)

    def act(self, obs: Columns, first: Array, explore: Explore | None) -> Array:
        return random_actions(self._action, obs, self._rng)


class _UserController:
    """Calls a function for each environment. A class is made anew for each episode, so that it can keep a state."""

    def __init__(self, name: str, own: Callable[..., Any], spec: Spec) -> None:
        self._name, self._own, self._spec = name, own, spec
        self._functions: dict[int, Callable[[Any], Any]] = {}

    def act(self, obs: Columns, first: Array, explore: Explore | None) -> Array:
        actions = self._spec.action.zeros(len(first))
        for env in range(len(first)):
            try:
                if first[env] or env not in self._functions:
                    self._functions[env] = self._own() if isinstance(self._own, type) else self._own
                parts = {leaf.path: obs[name][env].copy() for name, leaf in self._spec.observation.items()}
                action = as_array(self._functions[env](_nested(parts)))
                actions[env] = self._spec.action.stored(action.reshape(self._spec.action.shape))
                if problem := self._spec.action.problem(actions[env]):
                    raise ValueError(f"its action {problem}")
            except Exception as error:
                raise UserError(f"the baseline {self._name} failed: {summarize_error(error)}") from error
        return actions


def _nested(leaves: dict[tuple[str | int, ...], Array]) -> Any:
    """Rebuilds an observation from its leaves by path."""
    if () in leaves:
        return leaves[()]
    keys = list(dict.fromkeys(path[0] for path in leaves))
    parts = {key: _nested({path[1:]: leaf for path, leaf in leaves.items() if path[0] == key}) for key in keys}
    return tuple(parts.values()) if keys == list(range(len(keys))) else parts
