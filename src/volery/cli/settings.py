"""Config keys as flags: `--algo.batch-size 64` sets `algo.batch_size`."""

import argparse
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from volery.common.errors import UserError

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

Options = argparse.Namespace
Settings = dict[str, Any]


def split(arguments: Sequence[str], own_flags: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The arguments that are the command's own, and the rest as settings. A flag without a value is true."""
    own: list[str] = []
    settings: dict[str, Any] = {}
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        flag, has_value, value = argument.partition("=")
        if not flag.startswith("--") or flag.replace("_", "-") in own_flags:
            own.append(flag.replace("_", "-") + has_value + value if flag.startswith("--") else argument)
        elif flag == "--":
            raise UserError("a flag has no name.")
        else:
            takes_next = not has_value and rest and not rest[0].startswith("--")
            settings[flag[2:].replace("-", "_").lower()] = value if has_value else rest.pop(0) if takes_next else True
    return own, settings


def describe(
    algorithm: str | None,
    given: Mapping[str, Any] | None = None,
    rare_too: bool = False,
    include: Callable[[str], bool] = lambda _: True,
) -> str:
    from volery.config.keys import fields, section
    from volery.learner.algorithm_config import AlgorithmConfig
    from volery.learner.algorithms import config_type, plain_name

    algo = config_type(plain_name(algorithm), section(given or {}, "algo")) if algorithm else AlgorithmConfig
    hidden = {"format", "algorithm", "presets", *(f"algo.{key}" for key in algo.rare_settings if not rare_too)}
    shown = {key: field for key, field in fields(algo).items() if include(key) and key not in hidden}
    return "\n".join(["settings:", *(line for key, field in shown.items() for line in _lines(key, field))])


def _lines(key: str, field: "FieldInfo") -> Iterator[str]:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    default = field.default if isinstance(field.default, int | float | str) else None
    shown = "" if default is None else f"  (default: {str(default).lower()})"
    yield f"  --{key.replace('_', '-')} {'|'.join(choices) or 'VALUE'}{shown}"
    yield from textwrap.wrap(field.description or "", 100, initial_indent=" " * 8, subsequent_indent=" " * 8)
