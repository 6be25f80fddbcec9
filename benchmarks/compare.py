"""Volery against its peers and against bare loops. Writes docs/benchmark.md and its plot.

python benchmarks/compare.py [MEASURE ...]

Peers are installed from PyPI under benchmarks/.peers. The contenders take turns, and nothing else should run meanwhile.
A measure that is not named keeps its figures from results.json, under the hardware that they were taken on.
"""

import argparse
import dataclasses
import json
import math
import platform
import re
import statistics
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import asynchronous
import collection
import many_envs
import on_policy
import shard
import throughput
import time_to_score
import torch
from figures import Comparison
from matplotlib.figure import Figure

from volery.common import machine
from volery.learner.backend.hardware import has_bf16

HERE = Path(__file__).parent
RESULTS, PAGE, PLOT = (
    HERE / "results.json",
    HERE.parent / "docs" / "benchmark.md",
    HERE.parent / "docs" / "benchmark.png",
)
MEASURES = {
    "throughput": throughput.against_peers,
    "cheetah": partial(time_to_score.compare, "HalfCheetah-v5", 4_000, 480),
    "sbx-fast": partial(time_to_score.same_settings, "HalfCheetah-v5", 4_000, 240),
    "sbx-defaults": partial(time_to_score.sbx_defaults, "HalfCheetah-v5", 4_000, 480),
    "hopper": partial(time_to_score.compare, "Hopper-v5", 2_000, 150),
    "ppo": on_policy.against_baselines,
    "appo": asynchronous.on_uneven_steps,
    "appo-limits": asynchronous.where_it_gains_less,
    "parallel": many_envs.against_rsl_rl,
    "learner": throughput.against_a_bare_loop,
    "collection": collection.compare,
    "many-envs": many_envs.collecting,
    "memory": many_envs.memory,
    "shard": shard.against_cpprb,
    "compression": shard.compression,
}


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    precision = "with" if has_bf16(torch.device("cpu")) else "without"
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in ("volery", "torch", "ray", "numba"))
    return f"{machine.cores()} cores of {name[1] if name else platform.processor()}, {precision} bf16; {versions}"


def number(value: float) -> str:
    return "not reached" if math.isinf(value) else f"{value:,.0f}" if value >= 10 else f"{value:.1f}"


def table(comparison: Comparison) -> str:
    lines = [
        f"| {comparison.title} | {comparison.unit} | Range | Rounds | The first row is better by |",
        "|---|--:|--:|--:|--:|",
    ]
    for index, (name, values) in enumerate(comparison.values.items()):
        factor = comparison.advantage_over(name)
        cells = (
            name,
            number(statistics.median(values)),
            " to ".join(dict.fromkeys(map(number, (min(values), max(values))))),
            len(values),
        )
        lines.append(
            "| " + " | ".join(map(str, (*cells, f"{factor:.2f}x" if index and 0 < factor < math.inf else ""))) + " |"
        )
    return "\n".join(lines) + (f"\n\n{comparison.note}" if comparison.note else "")


def plot(comparisons: list[Comparison]) -> None:
    rows = math.ceil(len(comparisons) / 2)
    figure = Figure(figsize=(13, 1.5 * rows), layout="constrained")
    for index, comparison in enumerate(comparisons):
        axes = figure.add_subplot(rows, 2, index + 1)
        for row, values in enumerate(comparison.values.values()):
            if math.isfinite(median := statistics.median(values)):
                axes.barh(row, median, color="#9aa5b1" if row else "#2f7ed8")
            if missed := values.count(math.inf):
                axes.text(0, row, f" {missed} of {len(values)} not reached", va="center")
            axes.plot(values, [row] * len(values), "k|")
        axes.set_yticks(range(len(comparison.values)), list(comparison.values))
        axes.set(xlim=(0, None), ylim=(len(comparison.values) - 0.5, -0.5))
        lower = ", lower is better" * comparison.lower_is_better
        axes.set_title(f"{comparison.title} ({comparison.unit}{lower})", loc="right", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PLOT, dpi=80)


def publish(results: dict[str, Any]) -> None:
    by_hardware: dict[str, list[Comparison]] = {}
    for result in (results[name] for name in MEASURES if name in results):
        by_hardware.setdefault(result["hardware"], []).extend(Comparison(**each) for each in result["comparisons"])
    plot([comparison for comparisons in by_hardware.values() for comparison in comparisons])
    parts = [
        "# Benchmark",
        "Written by `python benchmarks/compare.py`. The figures are medians, and compare only within a table; "
        "[Performance](performance.md#the-benchmark) has the method.",
        f"![The tables below as bars, with a tick for each round]({PLOT.name})",
    ]
    for name, comparisons in by_hardware.items():
        processor, versions = name.split("; ")
        release, _, libraries = versions.partition(", ")
        parts += [f"## {release.capitalize()} on {processor}", f"With {libraries}.", *map(table, comparisons)]
    PAGE.write_text("\n\n".join(parts) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.measures) - set(MEASURES):
        parser.error(f"there is no measure {min(unknown)}")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in options.measures or MEASURES:
        comparisons = [dataclasses.asdict(comparison) for comparison in MEASURES[name](options.rounds)]
        results[name] = {"hardware": hardware(), "comparisons": comparisons}
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        publish(results)


if __name__ == "__main__":
    main()
