"""The table of scores as CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Sequence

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


def to_latex(scores: ScoreTable) -> str:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(f"{{{_latex(cell)}}}" for cell in cells) + r" \\"

    table = [
        "% Volery report",
        r"\begin{tabular}{l" + "r" * len(scores.variants) + "}",
        r"\hline",
        line(["Environment", *scores.variants]),
        r"\hline",
        *(line([row, *(f"{cell}{'*' * cell.is_marked}" for cell in cells)]) for row, cells in scores.rows.items()),
        r"\hline",
        r"\end{tabular}",
    ]
    notes = [*(f"* {note}" for note in scores.footnotes), *scores.notes]
    return "\n".join([*table, *(rf"\par{{\footnotesize {_latex(note)}}}" for note in notes)]) + "\n"


def _escape_formula(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character if character.isprintable() else " ") for character in text)
    return re.sub("-(?=-)", "-{}", escaped)  # or a flag's two hyphens become a dash
