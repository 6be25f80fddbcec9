"""The curve of one long SPR run, and whether its speed, memory and disk drift.

python benchmarks/long_run.py RUN_FOLDER docs/assault.png
"""

import argparse
import bisect
import itertools
import json
from collections.abc import Iterator
from statistics import fmean, median

import numpy as np
from matplotlib.figure import Figure

from volery.runs.folder import RunFolder
from volery.tools.report.records import ReportedRun, Row

WINDOW = 100  # episodes in the metric episode_return
SMOOTHED_GAMES = 10


def by_start(folder: RunFolder, rows: list[Row]) -> list[list[Row]]:
    starts = [json.loads(line)["time"] for line in folder.starts.read_bytes().splitlines()]
    return [list(part) for _, part in itertools.groupby(rows, lambda row: bisect.bisect(starts, row["time"]))]


def games(rows: list[Row]) -> Iterator[tuple[int, float]]:
    """Each one's step and score, from the running mean, which begins again with each start."""
    scores: list[float] = []
    for before, row in itertools.pairwise(rows):
        if new := row["episodes"] - before["episodes"]:
            kept = scores[-(WINDOW - new) :]
            score = (row["episode_return"] * (len(kept) + new) - sum(kept)) / new
            scores += [score] * new
            yield from [(row["env_steps"], score)] * new


def draw(played: list[tuple[int, float]], rows: list[Row], path: str) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    steps, scores = np.array(played).T
    left.plot(steps, scores, ".", color="grey", label="a training game")
    smooth = [scores[:end][-SMOOTHED_GAMES:].mean() for end in range(1, len(scores) + 1)]
    left.plot(steps, smooth, label=f"mean of the last {SMOOTHED_GAMES}")
    left.set(ylabel="score", ylim=(0, None))
    parts = [rows[start : start + 12] for start in range(0, len(rows), 12)]  # about a minute each
    for name in "latent_spread", "target_spread", "spr_loss":
        right.plot(*([fmean(row[key] for row in part) for part in parts] for key in ("env_steps", name)), label=name)
    for axes in left, right:
        axes.set(xlabel="env steps", xlim=(0, None))
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("picture")
    options = parser.parse_args()
    folder = RunFolder.existing(options.folder)
    run = ReportedRun.read(folder, "")
    starts = by_start(folder, run.rows)
    played = [game for rows in starts for game in games(rows)]
    learning = [row for row in run.rows if "spr_loss" in row and row["updates_per_second"]]
    draw(played, learning, options.picture)
    print(f"{run.last('seconds') / 60:.0f} minutes in {len(starts)} starts; {len(played)} games")
    for label, rows in ("first", learning[12:36]), ("last", learning[-25:-1]):  # two minutes each
        middle = {key: median(row[key] for row in rows) for key in rows[0] if all(key in row for row in rows)}
        megabytes = (
            f"{middle['memory_bytes'] / 1e6:,.0f} MB in all roles, {middle['replay_bytes'] / 1e6:,.0f} of it replay"
        )
        print(f"{label}: step {middle['env_steps']:,.0f}, {middle['updates_per_second']:.1f} updates/s, {megabytes}")
    for part in sorted(path for path in folder.path.iterdir() if path.is_dir()):
        print(f"{part.name}: {sum(file.stat().st_size for file in part.rglob('*')) / 1e6:,.1f} MB on disk")


if __name__ == "__main__":
    main()
