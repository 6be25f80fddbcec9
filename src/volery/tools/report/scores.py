"""The table of final scores, with its marks and notes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from volery.tools.report.marks import EVERY_SEED, first_few, marks, missing
from volery.tools.report.records import ReportedRun
from volery.tools.report.settings import grouped, task_differences
from volery.tools.report.statistics import RANDOM_AND_HUMAN, interquartile_mean, interval
from volery.tools.report.variants import between_environments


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


class ScoreTable:
    """The final scores, with a row for each environment and a column for each variant."""

    def __init__(
        self,
        variants: dict[str, list[ReportedRun]],
        duplicates: Mapping[ReportedRun, Sequence[str]],
        unread: Sequence[str],
    ) -> None:
        runs = [run for same in variants.values() for run in same]
        by_env = grouped(runs, lambda run: run.env)
        self._envs, self._seeds = sorted(by_env), sorted({run.seed for run in runs})
        self._task_keys = {env: task_differences(same) for env, same in by_env.items()}
        self._duplicates = duplicates
        self.variants = list(variants)
        columns = {label: list(self._column(label, same)) for label, same in variants.items()}
        self.cells = [cell for row in zip(*columns.values(), strict=True) for cell in row]
        self.cells += [
            cell for label, same in variants.items() for cell in self._atari_aggregates(label, same, columns[label])
        ]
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

    def _atari_aggregates(self, label: str, runs: list[ReportedRun], cells: Sequence[ScoreCell]) -> Iterator[ScoreCell]:
        """The mean and the median are taken over each game's mean, and the interquartile mean over all runs."""
        wanted = [env for env in self._envs if env in RANDOM_AND_HUMAN]
        games = []
        for env in wanted:
            random, human = RANDOM_AND_HUMAN[env]
            if scores := _final_scores([run for run in runs if run.env == env]):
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


def _final_scores(runs: Sequence[ReportedRun]) -> list[float]:
    return [score for run in runs if (score := run.final_score) is not None]


def _footnotes(label: str, cells: Sequence[ScoreCell]) -> Iterator[str]:
    if empty := [cell.row for cell in cells if cell.missing == EVERY_SEED]:
        yield f"{label} on {first_few(empty)} lacks {EVERY_SEED}."
    for cell in cells:
        if cell.missing and cell.missing != EVERY_SEED:
            yield f"{label} on {cell.row} lacks {cell.missing}."
        yield from (f"{label} on {cell.row}: {mark}." for mark in cell.marks)
