"""The base of every config section, which takes values as people type them."""

import copy
import json
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

LARGEST_COUNT = 10**15
OBSERVATION_SETTINGS = "wrappers", "action_mask", "pixels"
"""The config's keys and tables that decide what a policy sees."""


def _whole_number(value: Any) -> Any:
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        raise ValueError("must be a whole number, such as 5000, 1e6 or 1_000_000") from None
    if not number.is_finite() or number.copy_abs() > LARGEST_COUNT or number != number.to_integral_value():
        raise ValueError("must be a whole number no larger than 1e15")
    return int(number)


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"""must be JSON, such as '{{"g": 9.81}}' ({error})""") from None


def as_list(value: Any) -> list[Any]:
    """A list, one item of it, or either as text: JSON, or names with commas between them."""
    if isinstance(value, str):
        is_json = value.lstrip().startswith(("[", "{"))
        value = _parsed(value) if is_json else [name.strip() for name in value.split(",") if name.strip()]
    return list(value) if isinstance(value, list | tuple) else [value]


def normalize_key(key: Any) -> str:
    return str(key).lower().replace("-", "_")


Names = Annotated[tuple[str, ...], Field(max_length=64), BeforeValidator(as_list)]
FromJson = BeforeValidator(_parsed)
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]


def _is_number(kind: Any) -> bool:
    is_wrapped = get_origin(kind) in (Annotated, Union, UnionType)
    return _is_number(get_args(kind)[0]) if is_wrapped else kind in (int, float)


class Settings(BaseModel):
    """A config section. The docstring under each field is its `--help` text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _keys_as_typed(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        plain = {key if key in cls.model_fields else normalize_key(key): value for key, value in data.items()}
        if len(plain) < len(data):
            raise ValueError("sets a key twice")
        return plain

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and _is_number(kind):  # as a flag is without its value
            raise ValueError("must be a number")
        choices = [c for each in (kind, *get_args(kind)) if get_origin(each) is Literal for c in get_args(each)]
        return next((c for c in choices if isinstance(value, str) and normalize_key(c) == normalize_key(value)), value)


SettingsT = TypeVar("SettingsT", bound=type[Settings])


def with_defaults(**defaults: Any) -> Callable[[SettingsT], SettingsT]:
    """A class decorator that gives inherited settings other defaults. Declaring them again would lose their limits."""

    return _changing("default", defaults)


def without_settings(*names: str) -> Callable[[SettingsT], SettingsT]:
    """A class decorator for inherited settings that mean nothing here. They keep their defaults, and cannot be set."""
    return _changing("exclude", dict.fromkeys(names, True))


def _changing(attribute: str, values: dict[str, Any]) -> Callable[[SettingsT], SettingsT]:
    def decorate(cls: SettingsT) -> SettingsT:
        fields = cls.__pydantic_fields__
        for name, value in values.items():
            fields[name] = copy.copy(fields[name])
            setattr(fields[name], attribute, value)
        cls.model_rebuild(force=True)
        return cls

    return decorate


class Record(BaseModel):
    """Data that is sent or stored as JSON, and validated when it is read."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")
