"""Settings as a flat dict by dotted key, the form in which flags, files and presets are merged."""

import tomllib
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from volery.common.errors import UserError
from volery.common.settings import normalize_key
from volery.common.storage import Readable
from volery.config.schema import Config
from volery.learner.algorithm_config import AlgorithmConfig

FlatSettings = dict[str, Any]

_MAX_FILE_BYTES = 1 << 20
_TABLES = "env_kwargs", "spaces"  # single settings, though they look like sections


def fields(algo: type[AlgorithmConfig], root: type[BaseModel] = Config) -> dict[str, FieldInfo]:
    """Every setting of a run whose algorithm has the config type `algo`, by dotted key."""
    found: dict[str, FieldInfo] = {}
    for name, field in root.model_fields.items():
        section_type = algo if name == "algo" else field.annotation
        if isinstance(section_type, type) and issubclass(section_type, BaseModel):
            found |= {f"{name}.{key}": inner for key, inner in section_type.model_fields.items() if not inner.exclude}
        else:
            found[name] = field
    return found


def flatten(nested: Mapping[str, Any], origin: str) -> FlatSettings:
    """Turns sections into dotted keys, which may use - or _ and either case. `origin` is for error messages."""
    flat: FlatSettings = {}
    for name, value in nested.items():
        is_section = isinstance(value, Mapping) and normalize_key(name) not in _TABLES and "." not in name
        for key, inner in [(f"{name}.{key}", inner) for key, inner in value.items()] if is_section else [(name, value)]:
            if (normalized := _normalize_dotted(key)) in flat:
                raise UserError(f"{origin} sets {normalized} twice.")
            flat[normalized] = inner
    return flat


def _normalize_dotted(key: str) -> str:
    """The name of an argument in `env_kwargs` is left as it is, as it belongs to the environment."""
    table, dot, name = key.partition(".")
    return normalize_key(table) + dot + (name if normalize_key(table) == "env_kwargs" else normalize_key(name))


def section(flat: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): value for key, value in flat.items() if key.startswith(f"{name}.")}


def nest(flat: FlatSettings) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        table, _, name = key.rpartition(".")
        (nested.setdefault(table, {}) if table else nested)[name] = value
    return nested


def read_toml(path: Readable) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than 1 MB, the limit for a config file.")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from error
