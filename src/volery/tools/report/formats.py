"""A report's tables as CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from volery.tools.report.scores import ScoreTable

_COLUMNS = "env", "variant", "runs", "score", "deviation", "low", "high", "missing", "marks", "notes"
CSV_HEADERS = ",".join(_COLUMNS), ",".join(_COLUMNS[:-2])
"""The header lines by which a report's CSV is recognised: this release's, and that of 0.1."""

_LATEX = {character: "\\" + character for character in "&%$#_{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "`": r"\textasciigrave{}"}


def to_csv(scores: ScoreTable) -> str:
    """Returns one row for each cell. Notes that belong to no cell go in the first row."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(_COLUMNS)
    for index, cell in enumerate(scores.cells):
        numbers = cell.runs, cell.value, cell.deviation, *(cell.interval or (None, None))
        notes = [*cell.notes, *(scores.general_notes if index == 0 else ())]
        remarks = cell.missing, "; ".join(cell.marks), " ".join(notes)
        writer.writerow([*map(_escape_formula, (cell.row, cell.variant)), *numbers, *map(_escape_formula, remarks)])
    return text.getvalue()


def seeds_csv(scores: ScoreTable) -> str:
    rows = (
        (run.env, label, run.seed, run.final_score, int(run.last("env_steps")), int(run.last("updates")), run.name)
        for label, runs in scores.runs.items()
        for run in runs
    )
    return _csv("env variant seed score env_steps updates run", rows)


def curves_csv(scores: ScoreTable) -> str:
    rows = (
        (run.env, label, run.seed, metric, int(steps), int(updates), round(seconds, 3), value)
        for label, runs in scores.runs.items()
        for run in runs
        for metric in ("eval_return", "episode_return")
        for steps, updates, seconds, value in zip(
            *(run.curve(axis, metric)[0].tolist() for axis in ("env_steps", "updates")),
            *(each.tolist() for each in run.curve("seconds", metric)),
            strict=True,
        )
    )
    return _csv("env variant seed metric env_steps updates seconds value", rows)


def differences_csv(scores: ScoreTable) -> str:
    rows = ((x.env, x.variant, x.other, x.value, *(x.interval or (None, None))) for x in scores.differences)
    return _csv("env variant other difference low high", rows)


def _csv(header: str, rows: Iterable[Sequence[object]]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(header.split())
    writer.writerows([_escape_formula(x) if isinstance(x, str) else x for x in row] for row in rows)
    return text.getvalue()


def to_latex(scores: ScoreTable) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(f"{{{_latex(cell)}}}" for cell in cells) + r" \\"

    table = [
        "% Volery report",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex(scores.caption)}}}",
        r"\begin{tabular}{l" + "r" * len(scores.variants) + "}",
        r"\hline",
        line(["Environment", *scores.variants]),
        r"\hline",
        *(line([row, *(f"{cell}{'*' * cell.is_marked}" for cell in cells)]) for row, cells in scores.rows.items()),
        r"\hline",
        r"\end{tabular}",
    ]
    notes = [*(f"* {note}" for note in scores.footnotes), *scores.notes]
    return "\n".join([*table, *(rf"\par{{\footnotesize {_latex(note)}}}" for note in notes), r"\end{table}"]) + "\n"


def _escape_formula(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character if character.isprintable() else " ") for character in text)
    return re.sub("-(?=-)", "-{}", escaped)  # or a flag's two hyphens become a dash
