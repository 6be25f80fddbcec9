"""The base classes of config sections and JSON records, and the field types that accept values as people type them."""

import copy
import json
import os
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from volery.common.bucket.path import BucketPath

MAX_COUNT = 10**15
OBSERVATION_SETTINGS = "wrappers", "action_mask", "pixels"
"""The config's keys and tables that decide what a policy sees."""


def _parse_count(value: Any) -> Any:
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        raise ValueError("must be a whole number, such as 5000, 1e6 or 1_000_000") from None
    if not number.is_finite() or number.copy_abs() > MAX_COUNT or number != number.to_integral_value():
        raise ValueError("must be a whole number no larger than 1e15")
    return int(number)


def _parse_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"""must be JSON, such as '{{"g": 9.81}}' ({error})""") from None


def as_list(value: Any) -> list[Any]:
    """Makes a list from a list, a single item, JSON text, or names separated by commas."""
    if isinstance(value, str):
        is_json = value.lstrip().startswith(("[", "{"))
        value = _parse_json(value) if is_json else [name.strip() for name in value.split(",") if name.strip()]
    return list(value) if isinstance(value, list | tuple) else [value]


def _path_as_text(value: Any) -> Any:
    if isinstance(value, BucketPath):
        return str(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def normalize_key(key: Any) -> str:
    return str(key).lower().replace("-", "_")


Names = Annotated[tuple[str, ...], Field(max_length=64), BeforeValidator(as_list)]
PathText = Annotated[
    str,
    BeforeValidator(_path_as_text),
    Field(min_length=1),
]
FromJson = BeforeValidator(_parse_json)
Count = Annotated[int, Field(ge=0), BeforeValidator(_parse_count)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(_parse_count)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]


def _is_number(annotation: Any) -> bool:
    is_wrapped = get_origin(annotation) in (Annotated, Union, UnionType)
    return _is_number(get_args(annotation)[0]) if is_wrapped else annotation in (int, float)


class Settings(BaseModel):
    """A config section. The docstring under each field is its `--help` text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        normalized = {key if key in cls.model_fields else normalize_key(key): value for key, value in data.items()}
        if len(normalized) < len(data):
            raise ValueError("sets a key twice")
        return normalized

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_value(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and _is_number(annotation):  # a flag that was given without a value arrives as True
            raise ValueError("must be a number")
        choices = [
            c for each in (annotation, *get_args(annotation)) if get_origin(each) is Literal for c in get_args(each)
        ]
        return next((c for c in choices if isinstance(value, str) and normalize_key(c) == normalize_key(value)), value)


SettingsT = TypeVar("SettingsT", bound=type[Settings])


def with_defaults(**defaults: Any) -> Callable[[SettingsT], SettingsT]:
    """A class decorator that gives inherited settings other defaults. Declaring them again would lose their limits."""

    return _override_fields("default", defaults)


def without_settings(*names: str) -> Callable[[SettingsT], SettingsT]:
    """A class decorator for inherited settings that mean nothing here. They keep their defaults, and cannot be set."""
    return _override_fields("exclude", dict.fromkeys(names, True))


def _override_fields(attribute: str, values: dict[str, Any]) -> Callable[[SettingsT], SettingsT]:
    def decorate(cls: SettingsT) -> SettingsT:
        fields = cls.__pydantic_fields__
        for name, value in values.items():
            fields[name] = copy.copy(fields[name])
            setattr(fields[name], attribute, value)
        cls.model_rebuild(force=True)
        return cls

    return decorate


class JsonModel(BaseModel):
    """Data that is sent or stored as JSON, and validated when it is read."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")
