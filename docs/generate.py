"""Rewrites the parts of the manual that come from the code: python docs/generate.py"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from volery.config import preset
from volery.config.keys import fields
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms import ALGORITHMS, find_algorithm
from volery.learner.translation.algorithms import TRANSLATORS
from volery.telemetry.metrics import METRICS
from volery.translation.config import translation_fields

HERE = Path(__file__).parent
MARK = "<!-- From here on, this page is written by docs/generate.py. -->\n"


def _table(header: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [header.split(", "), ["---"] * len(header.split(", ")), *rows]
    return "".join(f"| {' | '.join(' '.join(cell.split()) for cell in line)} |\n" for line in lines)


def _default(field: FieldInfo) -> str:
    value = float(f"{field.default:.4g}") if isinstance(field.default, float) else field.default
    return f"`{json.dumps(value)}`".replace('"', "") if isinstance(value, int | float | str) else ""


def _meaning(field: FieldInfo) -> str:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    return str(field.description) + (f" One of: {', '.join(map(str, choices))}." if len(choices) > 1 else "")


def _algo_rows() -> Iterator[list[str]]:
    """A setting has one row for all the algorithms in which it means the same."""
    found: dict[tuple[str, str], dict[str, list[str]]] = {}
    for name in ALGORITHMS:
        for key, field in find_algorithm(name).Config.model_fields.items():
            if not field.exclude:
                found.setdefault((key, _meaning(field)), {}).setdefault(_default(field), []).append(name)
    for (key, meaning), defaults in sorted(found.items()):
        names = [name for name in ALGORITHMS if any(name in each for each in defaults.values())]
        usual, *others = sorted(defaults, key=lambda value: -len(defaults[value]))
        shown = "; ".join(filter(None, [usual, *(f"{', '.join(defaults[value])}: {value}" for value in others)]))
        yield [f"`{key}`", "all" if len(names) == len(ALGORITHMS) else ", ".join(names), shown, meaning]


def settings() -> str:
    sections: dict[str, list[list[str]]] = {}
    for key, field in fields(AlgorithmConfig).items():
        section, _, name = key.rpartition(".")
        sections.setdefault(section, []).append([f"`{name}`", _default(field), _meaning(field)])
    del sections["algo"]
    parts = [
        f"## {f'[{name}]' if name else 'The run'}\n\n" + _table("Key, Default, Meaning", rows)
        for name, rows in sections.items()
    ]
    parts.append("## [algo]\n\n" + _table("Key, For, Default, Meaning", _algo_rows()))
    parts.append(
        "## Presets\n\n" + _table("Name, Is", ([f"`{name}`", text] for name, text in preset.summaries().items()))
    )
    shared = "learner.", "checkpoint."
    translation = {key: field for name in TRANSLATORS for key, field in translation_fields(name).items()}
    rows = [[f"`{key}`", _default(x), _meaning(x)] for key, x in translation.items() if not key.startswith(shared)]
    parts.append(
        "## volery translate\n\nIt also takes the settings of [learner] and [checkpoint].\n\n"
        + _table("Key, Default, Meaning", rows)
    )
    return "\n".join(parts)


def metrics() -> str:
    algorithms = [*map(find_algorithm, ALGORITHMS), *TRANSLATORS.values()]
    every = dict.fromkeys([*METRICS, *(metric for algorithm in algorithms for metric in algorithm.metrics)])
    rows = ([f"`{m.name}`" + " (counter)" * m.counter, m.unit, m.help, ", ".join(m.labels), m.tag or ""] for m in every)
    return _table("Name, Unit, Meaning, Labels, TensorBoard", rows)


def pages() -> dict[Path, str]:
    """Each as it should be."""
    written = {HERE / "settings.md": settings(), HERE / "metrics.md": metrics()}
    return {path: f"{path.read_text().partition(MARK)[0]}{MARK}\n{text}" for path, text in written.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
