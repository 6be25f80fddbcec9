"""The base of every config section, which takes values as people type them."""

import copy
import json
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

LARGEST_COUNT = 10**15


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


FromJson = BeforeValidator(_parsed)
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


def _is_number(kind: Any) -> bool:
    is_wrapped = get_origin(kind) in (Annotated, Union, UnionType)
    return _is_number(get_args(kind)[0]) if is_wrapped else kind in (int, float)


class Settings(BaseModel):
    """A config section. The docstring under each field is its `--help` text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and _is_number(kind):  # as a flag is without its value
            raise ValueError("must be a number")
        return value.lower() if get_origin(kind) is Literal and isinstance(value, str) else value


SettingsT = TypeVar("SettingsT", bound=type[Settings])


def with_defaults(**defaults: Any) -> Callable[[SettingsT], SettingsT]:
    """A class decorator that gives inherited settings other defaults. Declaring them again would lose their limits."""

    def decorate(cls: SettingsT) -> SettingsT:
        fields = cls.__pydantic_fields__
        for name, value in defaults.items():
            fields[name] = copy.copy(fields[name])
            fields[name].default = value
        cls.model_rebuild(force=True)
        return cls

    return decorate


class Record(BaseModel):
    """Data that is sent or stored as JSON, and validated when it is read."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")
