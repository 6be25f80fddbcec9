"""A setting's value, as the report compares and shows it."""

import json
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class SettingValue:
    canonical: str
    """The same for equal values, whatever the order of their keys, and for 1 and 1.0."""
    text: str = field(compare=False)

    @classmethod
    def of(cls, plain: Any) -> Self:
        text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, default=str)
        return cls(json.dumps(_with_whole_numbers(plain), sort_keys=True, default=str), text)

    def __str__(self) -> str:
        return self.text


UNSET = SettingValue("", "unset")


def _with_whole_numbers(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {key: _with_whole_numbers(inner) for key, inner in plain.items()}
    if isinstance(plain, list):
        return [_with_whole_numbers(inner) for inner in plain]
    return int(plain) if isinstance(plain, float) and plain.is_integer() else plain
