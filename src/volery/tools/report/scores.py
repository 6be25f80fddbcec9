"""The table of final scores, and its CSV and LaTeX."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from volery.tools.report.atari import RANDOM_AND_HUMAN
from volery.tools.report.records import Run
from volery.tools.report.statistics import interquartile_mean, interval

_LATEX = {character: "\\" + character for character in "&%$#_{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$"}


@dataclass(frozen=True)
class Cell:
    """Of one variant: on one environment, or over the Atari games."""

    row: str
    variant: str
    runs: int
    value: float | None = None
    deviation: float | None = None
    interval: tuple[float, float] | None = None
    missing: str = ""
    is_normalised: bool = False

    def __str__(self) -> str:
        if self.value is None:
            return "none"
        digits = 3 if self.is_normalised else max(1, 2 - math.floor(math.log10(max(abs(self.value), 1e-4))))
        text = f"{self.value:.{digits}f}" + (f" ± {self.deviation:.{digits}f}" if self.deviation is not None else "")
        return text + (f" [{self.interval[0]:.3f}, {self.interval[1]:.3f}]" if self.interval else "")


class Scores:
    def __init__(self, variants: dict[str, list[Run]]) -> None:
        runs = [run for same in variants.values() for run in same]
        self._envs, self._seeds = sorted({run.env for run in runs}), sorted({run.seed for run in runs})
        self.variants = list(variants)
        self.cells = [self._on(env, label, same) for env in self._envs for label, same in variants.items()]
        self.notes = [f"{cell.variant} on {cell.row} lacks {cell.missing}." for cell in self.cells if cell.missing]
        self.cells += [cell for label, same in variants.items() for cell in self._over_atari(label, same)]
        if unknown := [env for env in self._envs if env.startswith("ALE/") and env not in RANDOM_AND_HUMAN]:
            self.notes.append(f"No human score is known for {', '.join(unknown)}.")

    @property
    def rows(self) -> dict[str, list[Cell]]:
        rows: dict[str, list[Cell]] = {}
        for cell in self.cells:
            rows.setdefault(cell.row, []).append(cell)
        return rows

    def to_csv(self) -> str:
        writer = csv.writer(text := io.StringIO())
        writer.writerow(["env", "variant", "runs", "score", "deviation", "low", "high", "missing"])
        for cell in self.cells:
            numbers = cell.runs, cell.value, cell.deviation, *(cell.interval or (None, None))
            writer.writerow([_not_a_formula(cell.row), _not_a_formula(cell.variant), *numbers, cell.missing])
        return text.getvalue()

    def to_latex(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return " & ".join(f"{{{_latex(cell)}}}" for cell in cells) + r" \\"

        body = [
            line([row, *(f"{cell}{'*' * bool(cell.missing)}" for cell in cells)]) for row, cells in self.rows.items()
        ]
        start = r"\begin{tabular}{l" + "r" * len(self.variants) + "}"
        table = [
            "% Volery report",
            start,
            r"\hline",
            line(["Environment", *self.variants]),
            r"\hline",
            *body,
            r"\hline",
            r"\end{tabular}",
        ]
        return "\n".join([*table, *(rf"\par{{\footnotesize * {_latex(note)}}}" for note in self.notes)]) + "\n"

    def _on(self, env: str, label: str, runs: list[Run]) -> Cell:
        here = [run for run in runs if run.env == env]
        scores = _finals(here)
        why = {run.seed: "no final evaluation" if run.state == "finished" else run.state for run in here}
        scored = {run.seed for run in here if run.final_score is not None}
        missing = ", ".join(f"seed {seed} ({why.get(seed, 'no run')})" for seed in self._seeds if seed not in scored)
        missing = missing if here else "every seed"
        mean = float(np.mean(scores)) if scores else None
        return Cell(
            env, label, len(scores), mean, float(np.std(scores, ddof=1)) if len(scores) > 1 else None, missing=missing
        )

    def _over_atari(self, label: str, runs: list[Run]) -> Iterator[Cell]:
        """The mean and the median are over each game's mean, and the interquartile mean over all runs."""
        wanted = [env for env in self._envs if env in RANDOM_AND_HUMAN]
        games = []
        for env in wanted:
            random, human = RANDOM_AND_HUMAN[env]
            if scores := _finals([run for run in runs if run.env == env]):
                games.append((np.array(scores) - random) / (human - random))
        missing = ", ".join(
            cell.row for cell in self.cells if cell.variant == label and cell.row in wanted and cell.missing
        )
        means, count = [game.mean() for game in games], sum(map(len, games))
        values = [np.mean(means), np.median(means), interquartile_mean(np.concatenate(games))] if games else []
        spread = interval(games).tolist() if count > len(games) else None
        for index, name in enumerate(["mean", "median", "interquartile mean"] if wanted else []):
            yield Cell(
                f"Human-normalised {name} ({len(wanted)} game{'s' * (len(wanted) > 1)})",
                label,
                count,
                float(values[index]) if values else None,
                interval=(spread[0], spread[1]) if spread and index == 2 else None,
                missing=missing and f"seeds of {missing}",
                is_normalised=True,
            )


def _finals(runs: Sequence[Run]) -> list[float]:
    return [score for run in runs if (score := run.final_score) is not None]


def _not_a_formula(text: str) -> str:
    """A spreadsheet would run a cell that starts like one."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _latex(text: str) -> str:
    return "".join(_LATEX.get(character, character if character.isprintable() else " ") for character in text)
