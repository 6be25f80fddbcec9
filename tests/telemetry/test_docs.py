from pathlib import Path

from volery.learner.algorithms import ALGORITHMS, find_algorithm
from volery.telemetry.table import METRICS

PAGE = Path(__file__).parents[2] / "docs" / "metrics.md"


def table():
    metrics = dict.fromkeys([*METRICS, *(metric for name in ALGORITHMS for metric in find_algorithm(name).metrics)])
    rows = ["| Name | Unit | Meaning | Labels | TensorBoard |", "|---|---|---|---|---|"]
    for metric in metrics:
        name = f"`{metric.name}`" + " (counter)" * metric.counter
        rows.append(f"| {name} | {metric.unit} | {metric.help} | {', '.join(metric.labels)} | {metric.tag or ''} |")
    return "\n".join(rows) + "\n"


def test_the_manual_has_the_current_metric_table():
    assert PAGE.read_text().endswith(table()), f"{PAGE.name} must end with:\n{table()}"
