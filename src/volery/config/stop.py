"""The rules that end a run before its --steps."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from volery.common.settings import Positive, PositiveCount, Settings, UnitInterval

OrNone = BeforeValidator(lambda value: None if isinstance(value, str) and value.lower() == "none" else value)
"""Lets a flag remove a setting that the stored run has."""


class StopConfig(Settings):
    """The `stop.*` settings. A run that one of them ends is finished, and gets its final evaluation."""

    __annotations__["return"] = Annotated[float | None, OrNone]  # Python has no other way to write this name
    vars()["return"] = Field(None, description="Finish once an evaluation's mean return is at least this.")
    success_rate: Annotated[UnitInterval | None, OrNone] = None
    """Finish once an evaluation's success rate is at least this. It needs is_success in the environment's info."""
    patience: Annotated[PositiveCount | None, OrNone] = None
    """Finish after this many evaluations in a row with no new best return (early stopping)."""
    seconds: Annotated[Positive | None, OrNone] = None
    """Finish after this many seconds of wall time, summed over all of the run's starts."""

    @property
    def rules(self) -> dict[str, Any]:
        """Those that are set, by name."""
        return self.model_dump(exclude_none=True)

    @property
    def score_rules(self) -> list[str]:
        """The names of those that are set, and that evaluations decide."""
        return sorted(self.rules.keys() - {"seconds"})
