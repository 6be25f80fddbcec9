"""Importing and calling the user's code, which may change the working directory, call sys.exit() or start processes."""

import atexit
import contextlib
import importlib
import multiprocessing
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

from volery.common.errors import RunFailed, UserError, did_you_mean, summarize_error
from volery.common.working_directory import EXTRAS, make_importable

P = ParamSpec("P")
T = TypeVar("T")

IMPORT_DIRECTORIES: dict[str, str] = {}
"""For each module that changed the working directory when it was imported, the directory that it moved to."""


class UserCodeExited(RunFailed):
    """The user's code called sys.exit(). Uncaught, that could end the command with status 0."""


class UserCodeGuard:
    """Calls the user's code, and shields the process from its sys.exit() and its changes of directory.

    The code keeps a working directory of its own, which the rest of the process never sees.
    """

    def __init__(self, name: str, directory: str | None = None) -> None:
        self.directory = directory
        """The working directory of the user's code, or None while it is the same as the process's."""
        self._name = name
        self._process_directory = str(Path.cwd())
        self._earlier_children = set(multiprocessing.active_children())

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self.directory:
            os.chdir(self.directory)
        try:
            return function(*args, **kwargs)
        except SystemExit as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise UserCodeExited(
                f"{self._name} called sys.exit({'' if error.code is None else repr(error.code)}) "
                f"({Path(frame.filename).name}, line {frame.lineno}).\n"
                "To end an episode, return terminated. To report a failure, raise an exception."
            ) from error
        finally:
            self._restore_directory()

    def end_children_at_exit(self) -> None:
        """Terminates the code's child processes at exit, when Python would wait for them. Until then they may be
        shared."""
        for child in set(multiprocessing.active_children()) - self._earlier_children:
            if not child.daemon:
                atexit.register(_terminate, child)

    def _restore_directory(self) -> None:
        try:
            now: str | None = os.getcwd()  # noqa: PTH109 (a Path would cost more than some envs' steps)
        except FileNotFoundError:
            now = None
        self.directory = None if now == self._process_directory else now
        if now != self._process_directory:
            with contextlib.suppress(FileNotFoundError):
                os.chdir(self._process_directory)


def _terminate(child: multiprocessing.process.BaseProcess) -> None:
    if child in multiprocessing.active_children():
        child.terminate()


def import_module(name: str, wanted_by: str, directory: Path | None = None) -> ModuleType:
    """Imports a module for the user, or raises UserError.

    `directory`, by default the working directory, is made importable first, unless the module is one of the extras.
    """
    directory = directory or Path.cwd()
    if name.partition(".")[0] not in EXTRAS:
        make_importable(str(directory), name)
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise UserError(f"{name} is not a module name. For the file envs/arm.py, write envs.arm:NAME.")
    guard = UserCodeGuard(f"the module {name}")
    try:
        module = guard.call(importlib.import_module, name)
    except UserCodeExited:
        raise
    except ModuleNotFoundError as error:
        fix = (
            f'Install it from Volery\'s folder with: pip install ".[{EXTRAS[error.name]}]"'
            if error.name in EXTRAS
            else f"Install it, or run from the folder that holds it (this is {directory})."
        )
        raise UserError(f"{wanted_by} needs the module {error.name}, which was not found.\n{fix}") from error
    except Exception as error:
        raise UserError(
            f"{wanted_by} needs the module {name}, which fails to import: {summarize_error(error)}"
        ) from error
    if guard.directory:
        IMPORT_DIRECTORIES[name] = guard.directory
    return module


def split_import_path(path: str) -> tuple[str, str]:
    """The module and the name in `module:Name`, or in `module.Name`."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    return module, name


def import_object(path: str, directory: Path | None = None) -> Any:
    module_name, name = split_import_path(path)
    if not module_name:
        raise UserError(f"{path} is not an import path. Write module:Name.")
    module = import_module(module_name, path, directory)
    if not hasattr(module, name):
        raise UserError(f"{module_name} has no {name}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def is_installed(file: Path) -> bool:
    return file.is_relative_to(sysconfig.get_path("purelib")) or bool(
        {"site-packages", "dist-packages"} & {*file.parts}
    )


def has_import_path(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", ""))
    return callable(value) and getattr(module, getattr(value, "__qualname__", ""), None) is value


def import_path_of(value: Any) -> Any:
    """A class or function as its import path. Anything else stays as it is."""
    if not callable(value):
        return value
    if not has_import_path(value):
        raise UserError(f"{value!r} has no import path. Define it at the top level of a module.")
    return f"{value.__module__}:{value.__qualname__}"
