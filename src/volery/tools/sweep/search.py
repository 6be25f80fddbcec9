"""Searching ranges of settings with Optuna, and checking the best on fresh seeds.

The study is rebuilt from search.json at each start, and each trial is an ordinary run, so a killed search goes on.
"""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import tomli_w

from volery.common.errors import RunFailed, UserError
from volery.common.files import printable
from volery.common.locations import Location, storage_at, write_atomically
from volery.common.roles import DEFAULT_START_SECONDS
from volery.common.secrets import redacted
from volery.common.signals import StopSignals
from volery.common.storage import WriteFailed
from volery.common.user_code import import_module
from volery.config.keys import FlatSettings, nest
from volery.config.layers import validate, with_presets
from volery.config.search import Range, Search
from volery.runs import commands, lease
from volery.runs.folder import RunFolder
from volery.runs.history import read_rows, scores_in
from volery.runs.trials import TRIALS_FOLDER, SearchRecord, Trial
from volery.telemetry.terminal import print_message
from volery.tools.sweep.runs import SweepRun, checked_runs, report_end, stop_all, train_all

_EVALUATIONS, _RANDOM_TRIALS, _TRIALS_BEFORE_PRUNING, _SHARE_BEFORE_PRUNING = 10, 8, 5, 0.3
_FRESH_SEEDS = 100_000


def search(space: Search, root: Location, parallel: int, trust_code: bool) -> None:
    optuna = import_module("optuna", "a search")
    config = validate(with_presets(space.shared), skip_algo=True)
    every = config.eval.every if "eval.every" in space.shared else max(1, config.steps // _EVALUATIONS)
    if not every:
        raise UserError("a search ranks its trials by their evaluations, so eval.every cannot be 0.")
    checked_runs(space.extremes(), root / TRIALS_FOLDER, parallel, trust_code)
    with _only_search_in(root):
        study = _Study(optuna, space, root, every, config.steps, config.seed, trust_code)
        if not study.run(parallel):
            print_message("stopped. Repeat the command to continue.")
        elif (best := study.record.best) is None:
            raise RunFailed(
                f"no trial finished with a score. See output.log in the folders under {root / TRIALS_FOLDER}."
            )
        else:
            _conclude(space, root, parallel, study.values(best), best, config.seed + _FRESH_SEEDS, trust_code)


class _Study:
    """The trials, and Optuna's view of them."""

    def __init__(
        self, optuna: Any, space: Search, root: Location, every: int, steps: int, seed: int, trust_code: bool = False
    ) -> None:
        self._trust_code = trust_code
        self._optuna, self._space, self._root = optuna, space, root
        self._every, self._steps, self._seed = every, steps, seed
        digest = hashlib.sha256(json.dumps([space.shared, space.ranges], sort_keys=True, default=repr).encode())
        self.record = SearchRecord.read(root) or SearchRecord(digest=digest.hexdigest())
        if self.record.digest != digest.hexdigest():
            raise UserError(f"{root} holds a search with other settings or ranges. Choose another --dir.")
        self._distributions = {key: _distribution(optuna, each) for key, each in space.ranges.items()}
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warmup = round(_SHARE_BEFORE_PRUNING * steps / every)
        self._study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed + len(self.record.trials)),
            pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, warmup)
            if space.config.prune
            else optuna.pruners.NopPruner(),
        )
        self._asked: list[Any] = []
        for number, trial in enumerate(self.record.trials):
            self._study.enqueue_trial(trial.drawn)
            self._asked.append(self._study.ask(self._distributions))
            for evaluation, score in trial.curve.items():
                self._asked[number].report(score, evaluation)
            if trial.state != "running":
                self._tell(number)

    def values(self, number: int) -> FlatSettings:
        return self._values(self.record.trials[number].drawn)

    def run(self, parallel: int) -> bool:
        """Returns False if a signal stopped it."""
        trials, budget = self.record.trials, self._space.config.trials
        queue = [number for number, trial in enumerate(trials) if trial.state == "running"]
        done = f"{len(trials) - len(queue):,} done, {parallel} at a time"
        print_message(f"{budget:,} trials in {printable(str(self._root))}: {done}")
        active: dict[int, SweepRun] = {}
        with StopSignals() as signals:
            while (active or queue or len(trials) < budget) and not signals.received:
                if len(active) < parallel and (queue or len(trials) < budget):
                    number = queue.pop(0) if queue else self._draw()
                    active[number] = self._run(number)
                for number, run in list(active.items()):
                    if self._has_ended(number, run):
                        del active[number]
                time.sleep(max((run.poll_seconds for run in active.values()), default=0))
            stop_all([run for run in active.values() if run.process])
        return not signals.received

    def _draw(self) -> int:
        self._asked.append(asked := self._study.ask(self._distributions))
        masked = {key: redacted(value, key) for key, value in self._values(asked.params).items()}
        self.record.trials.append(Trial(drawn=asked.params, values=masked))
        self.record.write(self._root)
        return len(self._asked) - 1

    def _values(self, drawn: dict[str, int | float]) -> FlatSettings:
        return {key: x[int(drawn[key])] if isinstance(x, list) else drawn[key] for key, x in self._space.ranges.items()}

    def _run(self, number: int) -> SweepRun:
        own = self.values(number) | {"seed": self._seed + number, "eval.every": self._every}
        folder = RunFolder(self._root / TRIALS_FOLDER / f"trial-{number}")
        return SweepRun(folder, self._space.settings(own), own.get("steps", self._steps), self._trust_code)

    def _has_ended(self, number: int, run: SweepRun) -> bool:
        if run.is_busy:
            if self.record.trials[number].state == "running" and self._is_unpromising(number, run):
                self._end(number, "pruned", [*self.record.trials[number].curve.values()][-1])
                commands.send(run.folder, commands.STOP)
            return False
        if self.record.trials[number].state == "running":
            if not (run.process or run.folder_error or run.is_finished):
                run.start()
                return False
            self._is_unpromising(number, run)
            if run.is_finished and (status := run.status) and status.eval_return is not None:
                self._end(number, "finished", status.eval_return)
            else:
                report_end(run)
                self._end(number, "failed", None)
        return True

    def _is_unpromising(self, number: int, run: SweepRun) -> bool:
        """Tells Optuna of the trial's new evaluations."""
        curve, is_new = self.record.trials[number].curve, False
        for score in scores_in(read_rows(run.folder.metrics)):
            position = score.env_steps or score.updates
            if score.updates and position < run.steps and (evaluation := position // self._every) not in curve:
                curve[evaluation], is_new = score.mean, True
                self._asked[number].report(score.mean, evaluation)
        return is_new and bool(self._asked[number].should_prune())

    def _end(self, number: int, state: str, score: float | None) -> None:
        trial = self.record.trials[number] = self.record.trials[number].model_copy(
            update={"state": state, "score": score}
        )
        self.record.write(self._root)
        self._tell(number)
        shown = ", ".join(
            f"{key} = {x:.4g}" if isinstance(x, float) else f"{key} = {x}" for key, x in trial.values.items()
        )
        print_message(printable(f"trial {number} {state}{'' if score is None else f' at {score:.4g}'}: {shown}"))

    def _tell(self, number: int) -> None:
        trial, states = self.record.trials[number], self._optuna.trial.TrialState
        state = {"finished": states.COMPLETE, "pruned": states.PRUNED, "failed": states.FAIL}[trial.state]
        self._study.tell(self._asked[number], trial.score if trial.state == "finished" else None, state)


def _distribution(optuna: Any, given: Range) -> Any:
    if isinstance(given, list):
        return optuna.distributions.CategoricalDistribution(range(len(given)))
    is_whole = isinstance(given.low, int) and isinstance(given.high, int)
    kind = optuna.distributions.IntDistribution if is_whole else optuna.distributions.FloatDistribution
    return kind(given.low, given.high, log=given.log)


def _conclude(
    space: Search, root: Location, parallel: int, values: FlatSettings, number: int, first_seed: int, trust_code: bool
) -> None:
    """The best trial's own score is too high, as it was chosen for it. So it and the defaults are trained again."""
    variants = {f"trial-{number}": space.settings(values), "defaults": space.settings({})}
    best = variants[f"trial-{number}"]
    text = f"# The settings of trial {number}, the best of the search.\n{tomli_w.dumps(nest(best))}"
    write_atomically(file := root / "best.toml", text.encode(), private=redacted(best) != best)
    seeds = range(first_seed, first_seed + space.config.check_seeds)
    named = {f"{name},seed={seed}": each | {"seed": seed} for name, each in variants.items() for seed in seeds}
    runs = checked_runs(named, root / "check", parallel, trust_code)
    if runs and train_all(runs, root / "check", parallel):
        for name in variants:
            found = [run.status.eval_return for run in runs if run.name.startswith(f"{name},") and run.status]
            if scores := [score for score in found if score is not None]:
                each = ", ".join(f"{score:.4g}" for score in scores)
                print_message(f"{name} on fresh seeds: mean return {fmean(scores):.4g} ({each})")
    print_message(printable(f"wrote {file}\nnext: volery train --config {file}"))


@contextlib.contextmanager
def _only_search_in(root: Location) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lease.hold(RunFolder(root / "search.lease").with_timeout(DEFAULT_START_SECONDS)))
        except lease.InUse:
            raise UserError(f"another search is running in {root}.") from None
        except WriteFailed as error:
            raise UserError(f"{root} cannot be written: {getattr(error.__cause__, 'strerror', error)}.") from error
        if storage_at(root / "best.toml").exists() and SearchRecord.read(root) is None:
            raise UserError(f"{root} has a best.toml that the search would overwrite. Choose another --dir.")
        yield
