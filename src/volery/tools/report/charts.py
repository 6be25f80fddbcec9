"""The learning curves as SVG. This is imported only once Matplotlib is known to be installed."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from volery.tools.report.records import ReportedRun
from volery.tools.report.statistics import interquartile_mean, interval

_POINTS, _MAX_DRAWN_POINTS = 100, 300
_METRICS = {"eval_return": "evaluation return", "episode_return": "training return"}
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))


def curves(by_colour: Sequence[tuple[str, Sequence[ReportedRun]]]) -> str:
    """Plots returns against steps (or updates) and against wall time, as SVG.

    Evaluation returns are shown if every variant has a curve of them, and training returns otherwise.
    """
    evaluated = all(any(len(run.curve("seconds", "eval_return")[0]) > 1 for run in runs) for _, runs in by_colour)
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
        axes.set(xlabel=label, xlim=(0, None))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    by_steps.set_ylabel(_METRICS[metric])
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.savefig(svg := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
