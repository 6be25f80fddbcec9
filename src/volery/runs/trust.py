"""Limits on the code that a run folder or a policy file may name, as it may have come from anybody.

Without --trust-code it may name registered ids, the user's own project, the classes of installed packages that are
built on Gymnasium or Volery, and what this user has trained with on this machine.
"""

import contextlib
import hashlib
import importlib.util
import inspect
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from volery.common.errors import UserError
from volery.common.locations import Location
from volery.common.user_code import import_module, import_path_of, is_installed, split_import_path
from volery.common.working_directory import EXTRAS, is_in_run_folder, make_importable

_BASE_PACKAGES = {"gym", "gymnasium", "volery"}


@dataclass(frozen=True)
class CodeReference:
    """An import path that a setting names, with the arguments that it would be called with."""

    kind: Literal["environment", "wrapper", "algorithm", "network", "callback", "tracker", "address"]
    path: str
    arguments: str = ""

    @property
    def module(self) -> str:
        return split_import_path(self.path)[0]


def policy_code_references(settings: Mapping[str, Any]) -> set[CodeReference]:
    """The code that the policy needs. `settings` have dotted keys and are unvalidated, as validation imports it."""
    algorithms = (str(import_path_of(settings.get(key))) for key in ("algorithm", "algo.learner"))
    found = {CodeReference("algorithm", path) for path in algorithms if ":" in path}
    network = settings.get("algo.network")
    return found | {CodeReference("network", str(import_path_of(network)))} if network else found


def env_code_references(settings: Mapping[str, Any]) -> set[CodeReference]:
    from volery.actors.wrappers import Wrappers

    found, env = set(), str(import_path_of(settings.get("env")))
    arguments, added = (_table(settings.get(key)) for key in ("env_kwargs", "eval.env_kwargs"))
    other = str(import_path_of(settings.get("eval.env") or env))
    for path, kwargs in (env, arguments), (other, arguments | added if other == env else added):
        if ":" in path:
            found.add(CodeReference("environment", path, _canonical(kwargs)))
    with contextlib.suppress(ValidationError):
        entries = TypeAdapter(Wrappers).validate_python(settings.get("wrappers", ()))
        found |= {CodeReference("wrapper", str(entry["name"]), _canonical(entry)) for entry in entries}
    return found


def code_references(settings: Mapping[str, Any]) -> set[CodeReference]:
    callback = {CodeReference("callback", str(settings["callback"]))} if settings.get("callback") else set()
    return policy_code_references(settings) | env_code_references(settings) | callback


def refuse_untrusted(source: Location, names: set[CodeReference]) -> None:
    """Raises UserError if any of `names` is untrusted. `source` is the run folder or file that names them."""
    for each in sorted(names, key=repr):
        if not (specs := _locate(each.module)) or os.path.exists(_trust_marker(each, specs)):  # noqa: PTH110
            continue
        if reason := _reason_not_to_import(each, specs, source.resolve()) or _reason_not_to_call(each, specs):
            raise UserError(
                f"{source} names {each.path} as its {each.kind}, which would run code that {reason}.\n"
                "If you trust whoever made it, add --trust-code (in Python, trust_code=True)."
            )


def tracker_references(folder: Location, names: Sequence[str]) -> set[CodeReference]:
    return {CodeReference("tracker", name, str(folder)) for name in names}


def refuse_unnamed_trackers(folder: Location, names: Sequence[str]) -> None:
    """Somebody else's run must not be uploaded with this user's login."""
    for each in tracker_references(folder, names):
        if not os.path.exists(_trust_marker(each, [])):  # noqa: PTH110
            raise UserError(
                f"{folder} was tracked in {each.path}, but not by you in this place.\n"
                f"Add --track {','.join(names)} to go on with that, or --track none."
            )


def address_reference(folder: Location, address: str) -> CodeReference:
    return CodeReference("address", "", f"{address} {folder}")


def refuse_unnamed_address(folder: Location, address: str) -> None:
    """Somebody else's run must not open a port on this machine, as they have its token."""
    if not os.path.exists(_trust_marker(address_reference(folder, address), [])):  # noqa: PTH110
        raise UserError(
            f"{folder} listened on {address}, but not for you in this place.\n"
            f"Add --listen {address} to go on with that. If somebody else has its file token, delete that first."
        )


def remember_trusted(names: set[CodeReference]) -> None:
    """Records that this user has trained with this code. Without a writable home folder, nothing is recorded."""
    for each in names:
        with contextlib.suppress(OSError, RuntimeError):
            (marker := _trust_marker(each, _locate(each.module))).parent.mkdir(0o700, parents=True, exist_ok=True)
            marker.touch()


def _trust_marker(reference: CodeReference, specs: list[ModuleSpec]) -> Path:
    """The file whose existence marks the code as trusted.

    Its name covers the module's location and the arguments: a module of the same name elsewhere is other code, and
    other arguments may make it do other things.
    """
    digest = hashlib.sha256(
        _canonical([reference.path, reference.arguments, [str(path) for path in _locations(specs)]]).encode()
    )
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 (a Path may raise)
    return Path(state, "volery", "trusted", digest.hexdigest()[:32])


def _reason_not_to_import(reference: CodeReference, specs: list[ModuleSpec], source: Location) -> str | None:
    top, locations = specs[0].name, _locations(specs)
    if reference.module == "__main__":
        return None
    if "__main__" in reference.module.split(".") or _is_stdlib(specs[0]):
        return "is not part of your project"
    if reference.module in sys.modules:
        return None
    if any(map(is_installed, locations)) or top == "volery":
        is_known = top in {*_BASE_PACKAGES, *EXTRAS} or _depends_on_base_package(top)
        return None if is_known else "is neither in your project nor in a package for Gymnasium or Volery"
    if any(is_in_run_folder(str(location)) for location in locations):
        return "lies in a run folder"
    if top not in sys.modules and any(location in (source, *source.parents) for location in _locations(specs[:1])):
        return f"may have come with it, as both are in the folder {top}"
    is_script = reference.kind != "environment" and locations[-1].suffix == ".py"  # importing a script may run anything
    mention = rb"\b%b\b|import \*" % re.escape(split_import_path(reference.path)[1].encode())
    return "does not define it" if is_script and not re.search(mention, locations[-1].read_bytes()) else None


def _reason_not_to_call(reference: CodeReference, specs: list[ModuleSpec]) -> str | None:
    """An algorithm or network is called only if it has the right base class."""
    if reference.kind in ("algorithm", "network"):
        return None
    from gymnasium import Env
    from gymnasium.vector import VectorEnv

    found = getattr(import_module(reference.module, reference.path), split_import_path(reference.path)[1], None)
    is_env_class = isinstance(found, type) and issubclass(found, Env | VectorEnv) and reference.kind != "callback"
    if not callable(found) or is_env_class:
        return None
    if inspect.isroutine(found) or isinstance(found, type):  # it may only have been imported there
        specs = _locate(found.__module__ or "builtins")
    return None if specs and _is_in_project(specs) else "is not part of your project"


def _locate(module: str) -> list[ModuleSpec]:
    """Finds the specs of the module's packages and of the module, as far as they exist. Nothing is imported."""
    top, *rest = module.split(".")
    if top == "__main__":
        return [ModuleSpec(top, None)]
    if not top.isidentifier():
        return []
    if top not in EXTRAS and top not in sys.modules:
        make_importable(str(Path.cwd()), top)
    try:
        specs = [spec] if (spec := importlib.util.find_spec(top)) else []
    except ValueError:  # this program has made it in memory
        return [ModuleSpec(top, None)]
    for name in rest if specs else ():
        if not (spec := PathFinder.find_spec(name, list(specs[-1].submodule_search_locations or ()))):
            break
        specs.append(spec)
    return specs


def _locations(specs: list[ModuleSpec]) -> list[Path]:
    """Each package's folders, and a module's file."""
    found = (spec.submodule_search_locations or [str(spec.origin)] * spec.has_location for spec in specs)
    return [Path(location).resolve() for locations in found for location in locations]


def _is_stdlib(spec: ModuleSpec) -> bool:
    library = Path(os.__file__).resolve().parent
    in_library = any(location.is_relative_to(library) and not is_installed(location) for location in _locations([spec]))
    return in_library or spec.origin in ("built-in", "frozen")


def _is_in_project(specs: list[ModuleSpec]) -> bool:
    is_library = specs[0].name in ("gymnasium", "volery") or _is_stdlib(specs[0])
    return not is_library and not any(map(is_installed, _locations(specs)))


def _depends_on_base_package(top: str) -> bool:
    requirements = (
        line for name in metadata.packages_distributions().get(top, ()) for line in metadata.requires(name) or ()
    )
    return any(
        re.split(r"[^\w.-]", line)[0].lower() in _BASE_PACKAGES and "extra ==" not in line for line in requirements
    )


def _table(value: Any) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):  # validation will refuse it
        value = json.loads(value) if isinstance(value, str) else value
    return dict(value) if isinstance(value, Mapping) else {}


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)
