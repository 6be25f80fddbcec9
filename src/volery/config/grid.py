"""A sweep file: settings for every run, and a [grid] table of lists whose combinations are the runs."""

import copy
import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from volery.common.errors import UserError
from volery.common.secrets import redacted
from volery.config.keys import FlatSettings, flatten, read_toml

MAX_RUNS = 10_000
_MAX_NAME_LENGTH = 120
_KWARGS = "env_kwargs"


def read_grid(file: Path) -> dict[str, FlatSettings]:
    """Returns each run's settings by its name. A name depends only on that run's values, so lists may grow later."""
    settings = read_toml(file)
    grids = [settings.pop(key) for key in list(settings) if key.lower() == "grid"]
    if len(grids) != 1 or not isinstance(grids[0], dict) or not grids[0]:
        raise UserError(
            f"{file} needs one [grid] table, with lists such as: seed = [0, 1, 2]\nOr, for a search, a [ranges] table."
        )
    shared, axes = flatten(settings, str(file)), dict(sorted(flatten(grids[0], str(file)).items()))
    if isinstance(axes.get(_KWARGS), dict):
        for key, values in _dotted_items(_KWARGS, axes.pop(_KWARGS)):
            if axes.setdefault(key, values) is not values:
                raise UserError(f"the grid of {file} sets {key} twice.")
    for key, values in axes.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"{key} in the grid of {file} must be a list of one value or more.")
        if key in shared:
            raise UserError(f"{file} sets {key} both in the grid and outside it.")
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise UserError(f"the grid of {file} has {count:,} combinations, and the limit is {MAX_RUNS:,}.")
    keys = sorted(axes, key=lambda key: key == "seed")  # so that a setting's seeds are neighbours
    points = [dict(zip(keys, values, strict=True)) for values in itertools.product(*(axes[key] for key in keys))]
    runs = [(_run_name(point), with_values(shared, point, file)) for point in points]
    name, times = Counter(name.casefold() for name, _ in runs).most_common(1)[0]
    if times > 1:
        raise UserError(f"the grid of {file} has {name} more than once.")
    return dict(runs)


def _dotted_items(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from (pair for name, inner in value.items() for pair in _dotted_items(f"{key}.{name}", inner))
    else:
        yield key, value


def with_values(shared: FlatSettings, point: FlatSettings, file: Path) -> FlatSettings:
    merged = copy.deepcopy(shared)
    for key, value in point.items():
        *tables, name = key.split(".") if key.startswith(f"{_KWARGS}.") else [key]
        table = merged
        for each in tables:
            if not isinstance(table := table.setdefault(each, {}), dict):
                raise UserError(f"{each} in {file} must be a table, as the grid adds to it.")
        table[name] = copy.deepcopy(value)
    return merged


def _run_name(point: FlatSettings) -> str:
    """A name that had to be shortened, redacted or made safe for a folder gets a hash, to keep it unique."""
    exact = ",".join(f"{key}={_value_text(value)}" for key, value in point.items())
    shown = ",".join(f"{key}={_value_text(redacted(value, key))}" for key, value in point.items())
    safe = re.sub(r"[^\w.,=+-]+", "-", shown, flags=re.ASCII)[:_MAX_NAME_LENGTH]
    return exact if safe == exact else f"{safe}-{hashlib.sha256(exact.encode()).hexdigest()[:6]}"


def _value_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # 1e5 is 100000
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
