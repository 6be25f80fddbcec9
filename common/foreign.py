"""Calling the user's code, which may change the working directory, call sys.exit() or leave processes behind."""

import atexit
import contextlib
import multiprocessing
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from volery.common.errors import RunFailed

P = ParamSpec("P")
T = TypeVar("T")


class CalledExit(RunFailed):
    """Left alone, a SystemExit would end the command with status 0."""


class Guard:
    """The code that it calls keeps a working directory of its own, which the rest of the process never sees."""

    def __init__(self, name: str, directory: str | None = None) -> None:
        self.directory = directory
        """None while that is the process's own."""
        self._name = name
        self._home = str(Path.cwd())
        self._earlier_children = set(multiprocessing.active_children())

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self.directory:
            os.chdir(self.directory)
        try:
            return function(*args, **kwargs)
        except SystemExit as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise CalledExit(
                f"{self._name} called sys.exit({'' if error.code is None else repr(error.code)}) "
                f"({Path(place.filename).name}, line {place.lineno}).\n"
                "To end an episode, return terminated. To report a failure, raise an exception."
            ) from error
        finally:
            self._return_home()

    def end_children_at_exit(self) -> None:
        """Python waits for them before it exits. Until then, other environments may be sharing them."""
        for child in set(multiprocessing.active_children()) - self._earlier_children:
            if not child.daemon:
                atexit.register(_terminate, child)

    def _return_home(self) -> None:
        try:
            now: str | None = os.getcwd()  # noqa: PTH109 (a Path would cost more than some envs' steps)
        except FileNotFoundError:
            now = None
        self.directory = None if now == self._home else now
        if now != self._home:
            with contextlib.suppress(FileNotFoundError):
                os.chdir(self._home)


def _terminate(child: multiprocessing.process.BaseProcess) -> None:
    if child in multiprocessing.active_children():
        child.terminate()
