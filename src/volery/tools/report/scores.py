"""The table of final scores, with its marks and notes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from volery.tools.report.marks import EVERY_SEED, first_few, marks, missing
from volery.tools.report.records import ReportedRun
from volery.tools.report.settings import grouped, task_differences
from volery.tools.report.statistics import RANDOM_AND_HUMAN, difference_interval, interquartile_mean, interval
from volery.tools.report.variants import between_environments

_MAX_PAIRED = 6


@dataclass(frozen=True)
class ScoreCell:
    """The score of one variant: on one environment, or aggregated over the Atari games."""

    row: str
    variant: str
    runs: int
    value: float | None = None
    deviation: float | None = None
    interval: tuple[float, float] | None = None
    missing: str = ""
    marks: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Remarks that, unlike marks, do not call the score into question."""
    is_normalised: bool = False

    @property
    def is_marked(self) -> bool:
        return bool(self.missing or self.marks)

    def __str__(self) -> str:
        if self.value is None:
            return "none"
        digits = 3 if self.is_normalised else max(1, 2 - math.floor(math.log10(max(abs(self.value), 1e-4))))
        text = f"{self.value:.{digits}f}" + (f" ± {self.deviation:.{digits}f}" if self.deviation is not None else "")
        return text + (f" [{self.interval[0]:.3f}, {self.interval[1]:.3f}]" if self.interval else "")


@dataclass(frozen=True)
class BaselineScore:
    """The mean return of a controller that does not learn."""

    env: str
    name: str
    value: float | None
    marks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Difference:
    """How much higher one variant's mean score is than another's, or than a baseline's."""

    env: str
    variant: str
    other: str
    value: float
    interval: tuple[float, float] | None


class ScoreTable:
    """The final scores, with a row for each environment and a column for each variant."""

    def __init__(
        self,
        variants: dict[str, list[ReportedRun]],
        duplicates: Mapping[ReportedRun, Sequence[str]],
        unread: Sequence[str],
        baselines: Sequence[BaselineScore] = (),
    ) -> None:
        runs = [run for same in variants.values() for run in same]
        by_env = grouped(runs, lambda run: run.env)
        self._envs, self._seeds = sorted(by_env), sorted({run.seed for run in runs})
        self._task_keys = {env: task_differences(same) for env, same in by_env.items()}
        self._duplicates = duplicates
        self.runs, self.baselines = variants, baselines
        columns = {label: list(self._column(label, same)) for label, same in variants.items()}
        for each in baselines:
            columns.setdefault(each.name, []).append(ScoreCell(each.env, each.name, 0, each.value, marks=each.marks))
        self.variants, columns = (
            list(columns),
            {label: sorted(x, key=lambda cell: cell.row) for label, x in columns.items()},
        )
        self.cells = [cell for row in zip(*columns.values(), strict=True) for cell in row]
        scores = {label: grouped(same, lambda run: run.env) for label, same in variants.items()}
        self._scores = {label: {env: _final_scores(x) for env, x in by_env.items()} for label, by_env in scores.items()}
        self.cells += [cell for label, cells in columns.items() for cell in self._atari_aggregates(label, cells)]
        self.footnotes = [note for label, cells in columns.items() for note in _footnotes(label, cells)]
        """What the stars in the table stand for."""
        self.general_notes = list(unread)
        if unknown := [env for env in self._envs if env.startswith("ALE/") and env not in RANDOM_AND_HUMAN]:
            self.general_notes.append(f"No human score is known for {', '.join(unknown)}.")

    @property
    def rows(self) -> dict[str, list[ScoreCell]]:
        rows: dict[str, list[ScoreCell]] = {}
        for cell in self.cells:
            rows.setdefault(cell.row, []).append(cell)
        return rows

    @property
    def notes(self) -> list[str]:
        return [*dict.fromkeys(note for cell in self.cells for note in cell.notes), *self.general_notes]

    @property
    def differences(self) -> list[Difference]:
        """Of each pair in a row, the better one first. In a long row, only the best is compared with the others."""
        found = []
        for env in self._envs:
            seeds = {label: by_env[env] for label, by_env in self._scores.items() if by_env.get(env)}
            ranked = sorted(seeds, key=lambda label: -np.mean(seeds[label]))
            fixed = {each.name: each.value for each in self.baselines if each.env == env and each.value is not None}
            for place, label in enumerate(ranked if len(ranked) <= _MAX_PAIRED else ranked[:1]):
                others: dict[str, list[float] | float] = {**{x: seeds[x] for x in ranked[place + 1 :]}, **fixed}
                for other, theirs in others.items():
                    value = float(np.mean(seeds[label]) - np.mean(theirs))
                    found.append(Difference(env, label, other, value, difference_interval(seeds[label], theirs)))
        return found

    @property
    def caption(self) -> str:
        scored = [run for same in self.runs.values() for run in same if run.final_score is not None]
        seeds = _span(len(each) for by_env in self._scores.values() for each in by_env.values() if each)
        steps = _span(int(run.last("env_steps") or run.last("updates")) for run in scored)
        unit = "environment steps" if any(run.last("env_steps") for run in scored) else "updates"
        episodes = _span(int(run.settings.get("eval.episodes", 0)) for run in scored)
        return (
            f"Return of the final policy after {steps} {unit}: mean ± sample standard deviation over {seeds} "
            f"seed{'s' * (seeds != '1')}. Each seed's score is the mean of {episodes} evaluation episodes."
            + " A baseline is played once on the same episodes."
            * bool(self.baselines)
        )

    def _column(self, label: str, runs: list[ReportedRun]) -> Iterator[ScoreCell]:
        keys = between_environments(runs)
        uneven = [f"From one environment to another, {label} differs in {', '.join(keys)}."] if keys else []
        by_env = grouped(runs, lambda run: run.env)
        for env in self._envs:
            here = by_env.get(env, [])
            scores = _final_scores(here)
            yield ScoreCell(
                env,
                label,
                len(scores),
                float(np.mean(scores)) if scores else None,
                float(np.std(scores, ddof=1)) if len(scores) > 1 else None,
                missing=missing(here, self._seeds),
                marks=tuple(marks(here, self._task_keys[env])),
                notes=(*(note for run in here for note in self._duplicates[run]), *(uneven if here else ())),
            )

    def _atari_aggregates(self, label: str, cells: Sequence[ScoreCell]) -> Iterator[ScoreCell]:
        """The mean and the median are taken over each game's mean, and the interquartile mean over all runs."""
        wanted = [env for env in self._envs if env in RANDOM_AND_HUMAN]
        games = []
        for env in wanted:
            random, human = RANDOM_AND_HUMAN[env]
            fixed = [each.value for each in self.baselines if (each.env, each.name) == (env, label)]
            if scores := self._scores.get(label, {}).get(env) or [x for x in fixed if x is not None]:
                games.append((np.array(scores) - random) / (human - random))
        lacking = ", ".join(cell.row for cell in cells if cell.row in wanted and cell.missing)
        marked = ", ".join(cell.row for cell in cells if cell.row in wanted and cell.marks)
        means, count = [game.mean() for game in games], sum(map(len, games))
        values = [np.mean(means), np.median(means), interquartile_mean(np.concatenate(games))] if games else []
        bounds = interval(games).tolist() if count > len(games) else None
        for index, name in enumerate(["mean", "median", "interquartile mean"] if wanted else []):
            yield ScoreCell(
                f"Human-normalised {name} ({len(wanted)} game{'s' * (len(wanted) > 1)})",
                label,
                count,
                float(values[index]) if values else None,
                interval=(bounds[0], bounds[1]) if bounds and index == 2 else None,
                missing=lacking and f"seeds of {lacking}",
                marks=(f"see the marks of {marked}",) if marked else (),
                is_normalised=True,
            )


def _span(numbers: Iterable[int]) -> str:
    ordered = sorted(numbers) or [0]
    return f"{ordered[0]:,}" + (f" to {ordered[-1]:,}" if ordered[-1] != ordered[0] else "")


def _final_scores(runs: Sequence[ReportedRun]) -> list[float]:
    return [score for run in runs if (score := run.final_score) is not None]


def _footnotes(label: str, cells: Sequence[ScoreCell]) -> Iterator[str]:
    if empty := [cell.row for cell in cells if cell.missing == EVERY_SEED]:
        yield f"{label} on {first_few(empty)} lacks {EVERY_SEED}."
    for cell in cells:
        if cell.missing and cell.missing != EVERY_SEED:
            yield f"{label} on {cell.row} lacks {cell.missing}."
        yield from (f"{label} on {cell.row}: {mark}." for mark in cell.marks)
