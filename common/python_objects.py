"""Functions and classes that exist only in the user's own process: lambdas, closures, and those of a notebook.

A run's settings hold only a name for each. The objects travel to Ray's workers in memory, and are never stored.
"""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from volery.common.errors import UserError, summarize_error
from volery.common.user_code import has_import_path, import_path_of

UNNAMED, _MAIN = "<python>:", "__main__:"
_ARGUMENTS = {"env": "env=...", "eval.env": 'eval={"env": ...}', "callback": "callback=..."}
"""The settings that take such an object, and how each is given in Python."""
_GIVEN: ContextVar[Mapping[str, Any]] = ContextVar("given", default={})  # noqa: B039 (it is never changed)


@contextlib.contextmanager
def naming_objects(settings: Mapping[str, Any], stored_env: str | None = None) -> Iterator[dict[str, Any]]:
    """Yields the settings, by dotted key, with a name in place of each function. `find_object` then knows the names.

    `stored_env` is the name of a run's env that this process may lack. A function that is given takes its place.
    """
    named, given = dict(settings), {}
    for key in _ARGUMENTS.keys() & settings.keys():
        if callable(value := settings[key]) and key == "env" and stored_env:
            given[stored_env], named[key] = value, stored_env
        elif has_import_path(value):
            named[key] = import_path_of(value)
        elif callable(value):
            given[UNNAMED + key], named[key] = value, UNNAMED + key
        elif hasattr(value, "step"):
            raise UserError(f"{key} must be a function that makes an environment, as in: lambda: gym.make(ID)")
    token = _GIVEN.set(given)
    try:
        yield named
    finally:
        _GIVEN.reset(token)


def find_object(name: str, key: str) -> Any:
    """Returns the object that the setting `key` names, or None if any process can import it."""
    if not name.startswith((UNNAMED, _MAIN)):
        return _GIVEN.get().get(name)
    found = _GIVEN.get().get(name) or getattr(sys.modules["__main__"], name.removeprefix(_MAIN), None)
    if found is None:
        key = name.removeprefix(UNNAMED) if name.startswith(UNNAMED) else key
        fix = f"Give it again in Python, as in: volery.resume(run, {_ARGUMENTS.get(key)})"
        fix += "\nvolery.evaluate takes env= too, and volery eval takes --env." * key.endswith("env")
        raise UserError(
            f"{key} is {name}, which was made in a Python script or notebook, and is not stored with a run.\n"
            + (fix if key in _ARGUMENTS else "Define it again in the script that opens the run.")
        )
    return found


def describe_object(value: Any, depth: int = 4) -> object:
    """What tells one lambda from another: its code, and the plain values that it uses. It holds no address."""
    inner = partial(describe_object, depth=depth - 1)
    match value:
        case None | bool() | int() | float() | str() | PurePath():
            return repr(value)
        case tuple() | list() if depth:
            return [inner(each) for each in value[:100]]
        case dict() if depth:
            return [(inner(key), inner(each)) for key, each in itertools.islice(value.items(), 100)]
        case partial() if depth:
            return [inner(value.func), inner(value.args), inner(value.keywords)]
        case CodeType() if depth:
            return [value.co_code.hex(), value.co_names, inner(value.co_consts)]
        case FunctionType() if depth and not has_import_path(value):
            return [inner(each) for each in (value.__code__, value.__defaults__, _used_variables(value))]
    return getattr(value, "__qualname__", type(value).__qualname__)


def _used_variables(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    used = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            used[name] = cell.cell_contents
    return dict(sorted(used.items()))


class Objects(dict[str, Any]):
    """Such objects by name. Their pickle holds `sys.path`, as they may use modules that a notebook has added to it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (sys.path if self else [], cloudpickle.dumps(dict(self)))


def _unpickled(path: list[str], pickled: bytes) -> Objects:
    sys.path += [entry for entry in path if entry not in sys.path]
    return Objects(cloudpickle.loads(pickled))


def require_sendable(name: str, value: object) -> None:
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        raise UserError(
            f"{name} cannot be sent to Ray's processes: {summarize_error(error)}\n"
            'Open connections and files inside the environment, or train in one process, with runtime="inline".'
        ) from error
