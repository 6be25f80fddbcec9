"""A sweep file that has [ranges] to search in place of a [grid], and a budget under [search]."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, ValidationError, model_validator

from volery.common.errors import UserError
from volery.common.settings import Count, PositiveCount, Settings, normalize_key
from volery.config.grid import MAX_RUNS, with_values
from volery.config.keys import FlatSettings, flatten, read_toml
from volery.config.layers import requirement


class SearchConfig(Settings):
    """The table [search]."""

    trials: Annotated[PositiveCount, Field(le=MAX_RUNS)]
    check_seeds: Annotated[Count, Field(le=100)] = 3
    prune: bool = True


class Interval(Settings):
    """Whole numbers, if both ends are written as such."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and with log above 0")
        return self


Range = Interval | list[JsonValue]


@dataclass(frozen=True)
class Search:
    """The contents of such a file."""

    file: Path
    config: SearchConfig
    shared: FlatSettings
    ranges: dict[str, Range]

    def settings(self, values: FlatSettings) -> FlatSettings:
        return with_values(self.shared, values, self.file)

    def extremes(self) -> dict[str, FlatSettings]:
        """By name, settings that between them have every end and every choice, so that a wrong one shows at once."""
        ends = {key: x if isinstance(x, list) else [x.low, x.high] for key, x in self.ranges.items()}
        return {
            f"that tries value {index + 1} of every list or range": self.settings(
                {key: x[min(index, len(x) - 1)] for key, x in ends.items()}
            )
            for index in range(max(map(len, ends.values())))
        }


def is_search(file: Path) -> bool:
    return bool({"search", "ranges"} & {key.lower() for key in read_toml(file)})


def read_search(file: Path) -> Search:
    settings = read_toml(file)
    tables = {key.lower(): settings.pop(key) for key in list(settings) if key.lower() in ("search", "ranges", "grid")}
    if tables.keys() != {"search", "ranges"} or not all(isinstance(x, dict) and x for x in tables.values()):
        raise UserError(
            f"{file} needs a [search] table, a [ranges] table and no [grid].\n"
            "Under [search]: trials = 20. Under [ranges]: algo.learning_rate = {low = 1e-5, high = 1e-2, log = true}"
        )
    shared, key = flatten(settings, str(file)), "search"
    try:
        config, ranges = SearchConfig.model_validate(tables["search"]), dict[str, Range]()
        for key, given in flatten(dict(_leaves(tables["ranges"])), str(file)).items():
            if key in shared or key in ("seed", "env", "env_kwargs"):
                raise UserError(
                    f"{key} in {file} cannot have a range{', as it is set outside [ranges]' * (key in shared)}."
                )
            if not isinstance(given, list | tuple) or not given:
                raise UserError(f"{key} in the ranges of {file} must be a list of choices, or have a low and a high.")
            ranges[key] = given if isinstance(given, list) else Interval.model_validate(given[0])
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{'.'.join([key, *map(str, first['loc'][:1])])} in {file}: {requirement(first)}.") from None
    return Search(file, config, shared, dict(sorted(ranges.items())))


def _leaves(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """An interval comes in a tuple, so that it is not taken for a section."""
    for name, value in table.items():
        if not isinstance(value, dict):
            yield prefix + name, value
        elif Interval.model_fields.keys() & map(normalize_key, value):
            yield prefix + name, (value,)
        else:
            yield from _leaves(value, f"{prefix}{name}.")
