"""A setting's value, as the report compares and shows it."""

import json
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class SettingValue:
    """A setting's value, compared by its canonical form and shown as its text."""

    canonical: str
    """The same for equal values, whatever the order of their keys, and for 1 and 1.0."""
    text: str = field(compare=False)

    @classmethod
    def of(cls, value: Any) -> Self:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        return cls(json.dumps(_with_whole_numbers(value), sort_keys=True, default=str), text)

    def __str__(self) -> str:
        return self.text


UNSET = SettingValue("", "unset")


def _with_whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_whole_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_whole_numbers(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
