"""The learning curves as SVG and PDF. This is imported only once Matplotlib is known to be installed."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from volery.tools.report.records import ReportedRun
from volery.tools.report.statistics import interquartile_mean, interval

PDF_CREATOR = "Volery report"
_POINTS, _MAX_DRAWN_POINTS = 100, 300
_MAX_LABEL, _MAX_IN_LEGEND = 100, 12
_METRICS = {"eval_return": "evaluation return", "episode_return": "training return"}
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))


class Line(NamedTuple):
    """A variant's runs, or a baseline's score."""

    label: str
    colour: str
    runs: Sequence[ReportedRun] = ()
    level: float | None = None


def as_svg(figure: Figure) -> str:
    figure.savefig(svg := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def as_pdf(figure: Figure, title: str, lines: Sequence[Line]) -> bytes:
    """Adds the title and the legend, which the page has as text. Journals refuse Matplotlib's usual Type 3 fonts."""
    with rc_context({"pdf.fonttype": 42, "text.parse_math": False}), warnings.catch_warnings(action="ignore"):
        handles = [Line2D([], [], color=each.colour, linestyle="-" if each.runs else "--") for each in lines]
        labels = [textwrap.shorten(each.label, _MAX_LABEL) or " " for each in lines[:_MAX_IN_LEGEND]]
        figure.legend(
            handles[: len(labels)], labels, loc="outside lower center", ncols=min(len(labels), 3), frameon=False
        )
        figure.suptitle(title)
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"Creator": PDF_CREATOR, "CreationDate": None})
    return pdf.getvalue()


def curves(drawn: Sequence[Line]) -> Figure:
    """Plots returns against steps (or updates) and against wall time.

    Evaluation returns are shown if every variant has a curve of them, and training returns otherwise.
    """
    by_colour = [(each.colour, each.runs) for each in drawn if each.runs]
    evaluated = all(
        any(np.count_nonzero(run.curve("updates", "eval_return")[0]) > 1 for run in runs) for _, runs in by_colour
    )
    metric = "eval_return" if evaluated else "episode_return"
    longest = max(run.last("seconds") for _, runs in by_colour for run in runs)
    unit, seconds = next(each for each in _UNITS if longest >= 3 * each[1] or each[1] == 1)
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    count = "env_steps" if any(run.last("env_steps") for _, runs in by_colour for run in runs) else "updates"
    for axes, axis, scale, label in (by_steps, count, 1, count.replace("_", " ")), (by_time, "seconds", seconds, unit):
        for colour, runs in by_colour:
            lines = [(x / scale, y) for x, y in (run.curve(axis, metric) for run in runs) if len(x)]
            for x, y in lines:
                kept = np.unique(np.linspace(0, len(x) - 1, _MAX_DRAWN_POINTS).astype(int))
                faint = {"alpha": 0.35, "linewidth": 0.7} if len(lines) > 1 else {}
                axes.plot(x[kept], y[kept], color=colour, marker="." if len(x) == 1 else "", **faint)
            # Only where every seed has a value: a run that has got less far would bend the curve where it ends.
            if len(lines) > 1 and (start := max(x[0] for x, _ in lines)) < (end := min(x[-1] for x, _ in lines)):
                grid = np.linspace(start, end, _POINTS)
                values = np.array([np.interp(grid, x, y) for x, y in lines])
                axes.plot(grid, interquartile_mean(values), color=colour, linewidth=2)
                axes.fill_between(grid, *interval([values]), color=colour, alpha=0.15, linewidth=0)
        for each in drawn:
            if each.level is not None:
                axes.axhline(each.level, color=each.colour, linestyle="--", linewidth=1.2)
        axes.set(xlabel=label, xlim=(0, None))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    by_steps.set_ylabel(_METRICS[metric])
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure
