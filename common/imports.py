"""Finding the user's own code by its import path."""

import importlib
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

from volery.common.errors import UserError, nearest, summary
from volery.common.foreign import CalledExit, Guard
from volery.common.working_directory import EXTRAS, make_importable

MOVED_TO: dict[str, str] = {}
"""By module, the working directory that importing it chose."""


def import_module(name: str, wanted_by: str, directory: Path | None = None) -> ModuleType:
    """`directory`, by default the working directory, is made importable first, unless this is one of the extras."""
    directory = directory or Path.cwd()
    if name.partition(".")[0] not in EXTRAS:
        make_importable(str(directory), name)
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise UserError(f"{name} is not a module name. For the file envs/arm.py, write envs.arm:NAME.")
    guard = Guard(f"the module {name}")
    try:
        module = guard.call(importlib.import_module, name)
    except CalledExit:
        raise
    except ModuleNotFoundError as error:
        way_out = (
            f'Install it from Volery\'s folder with: pip install ".[{EXTRAS[error.name]}]"'
            if error.name in EXTRAS
            else f"Install it, or run from the folder that holds it (this is {directory})."
        )
        raise UserError(f"{wanted_by} needs the module {error.name}, which was not found.\n{way_out}") from error
    except Exception as error:
        raise UserError(f"{wanted_by} needs the module {name}, which fails to import: {summary(error)}") from error
    if guard.directory:
        MOVED_TO[name] = guard.directory
    return module


def split_path(path: str) -> tuple[str, str]:
    """The module and the name in `module:Name`, or in `module.Name`."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    return module, name


def import_object(path: str, directory: Path | None = None) -> Any:
    module_name, name = split_path(path)
    if not module_name:
        raise UserError(f"{path} is not an import path. Write module:Name.")
    module = import_module(module_name, path, directory)
    if not hasattr(module, name):
        raise UserError(f"{module_name} has no {name}.{nearest(name, vars(module))}")
    return getattr(module, name)


def is_installed(file: Path) -> bool:
    return file.is_relative_to(sysconfig.get_path("purelib")) or bool(
        {"site-packages", "dist-packages"} & {*file.parts}
    )


def path_of(thing: Any) -> Any:
    """A class or function as its import path. Anything else stays as it is."""
    if not callable(thing):
        return thing
    name = getattr(thing, "__qualname__", "")
    if getattr(sys.modules.get(getattr(thing, "__module__", "")), name, None) is not thing:
        raise UserError(f"{thing!r} has no import path. Define it at the top level of a module.")
    return f"{thing.__module__}:{name}"
