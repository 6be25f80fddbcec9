"""search.json: the trials of a search, in the folder that holds their runs."""

from typing import Literal, Self

from pydantic import Field, JsonValue, ValidationError

from volery.common.errors import UserError
from volery.common.locations import Location, storage_at, write_atomically
from volery.common.settings import JsonModel

FILE, TRIALS_FOLDER = "search.json", "trials"


class Trial(JsonModel):
    """One set of values, and how it did."""

    state: Literal["running", "finished", "pruned", "failed"] = "running"
    drawn: dict[str, int | float]
    """By key, the number that was drawn or, for a list, the index of the choice."""
    values: dict[str, JsonValue]
    """The settings that those stand for, with secrets masked."""
    score: float | None = None
    """The final evaluation's return or, if it was pruned, the latest."""
    curve: dict[int, float] = Field(default_factory=dict)
    """The return in each periodic evaluation, by its number."""


class SearchRecord(JsonModel):
    """The contents of search.json. A trial's number is its index."""

    format: Literal[2] = 2
    digest: str
    """Of the settings and the ranges, which cannot change once trials have used them."""
    trials: list[Trial] = Field(default_factory=list)

    @property
    def best(self) -> int | None:
        scores = {
            n: each.score for n, each in enumerate(self.trials) if each.state == "finished" and each.score is not None
        }
        return max(scores, key=scores.__getitem__, default=None)

    @classmethod
    def read(cls, root: Location) -> Self | None:
        try:
            return cls.model_validate_json(file.read_bytes()) if (file := storage_at(root / FILE)).is_file() else None
        except (OSError, ValidationError) as error:
            raise UserError(f"{root / FILE} is damaged, or is not the record of a search: {error}") from error

    def write(self, root: Location) -> None:
        write_atomically(root / FILE, self.model_dump_json(indent=1).encode())
