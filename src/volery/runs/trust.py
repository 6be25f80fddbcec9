"""Which code a run folder or a policy file may name. It may have come from anybody.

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
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from volery.common.errors import UserError
from volery.common.user_code import import_module, import_path_of, is_installed, split_import_path
from volery.common.working_directory import EXTRAS, is_in_run_folder, make_importable

_BASES = {"gym", "gymnasium", "volery"}


@dataclass(frozen=True)
class CodeReference:
    """An import path in some settings."""

    kind: Literal["environment", "wrapper", "algorithm", "network"]
    path: str
    arguments: str = ""

    @property
    def module(self) -> str:
        return split_import_path(self.path)[0]


def policy_code_references(settings: Mapping[str, Any]) -> set[CodeReference]:
    """`settings` have dotted keys, and have not been validated, as that imports them."""
    algorithms = (str(import_path_of(settings.get(key))) for key in ("algorithm", "algo.learner"))
    found = {CodeReference("algorithm", path) for path in algorithms if ":" in path}
    network = settings.get("algo.network")
    return found | {CodeReference("network", str(import_path_of(network)))} if network else found


def env_code_references(settings: Mapping[str, Any]) -> set[CodeReference]:
    from volery.actors.wrappers import Wrappers

    found, arguments = set(), settings.get("env_kwargs") or {}
    with contextlib.suppress(ValueError, RecursionError):  # validation will refuse it
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if ":" in (env := str(import_path_of(settings.get("env")))):
        found.add(CodeReference("environment", env, _canonical(arguments)))
    with contextlib.suppress(ValidationError):
        entries = TypeAdapter(Wrappers).validate_python(settings.get("wrappers", ()))
        found |= {CodeReference("wrapper", str(entry["name"]), _canonical(entry)) for entry in entries}
    return found


def code_references(settings: Mapping[str, Any]) -> set[CodeReference]:
    return policy_code_references(settings) | env_code_references(settings)


def refuse_untrusted(source: Path, names: set[CodeReference]) -> None:
    """`source` is the run folder or file that has these names."""
    for each in sorted(names, key=repr):
        if not (specs := _locate(each.module)) or os.path.exists(_record(each, specs)):  # noqa: PTH110
            continue
        if reason := _against_importing(each, specs, source.resolve()) or _against_calling(each, specs):
            raise UserError(
                f"{source} names {each.path} as its {each.kind}, which would run code that {reason}.\n"
                "If you trust whoever made it, add --trust-code (in Python, trust_code=True)."
            )


def remember_trusted(names: set[CodeReference]) -> None:
    """With no home folder to write to, the other rules still hold."""
    for each in names:
        with contextlib.suppress(OSError, RuntimeError):
            (record := _record(each, _locate(each.module))).parent.mkdir(0o700, parents=True, exist_ok=True)
            record.touch()


def _record(named: CodeReference, specs: list[ModuleSpec]) -> Path:
    """A module of the same name in another place is other code, and other arguments may make it do other things."""
    digest = hashlib.sha256(_canonical([named.path, named.arguments, [str(path) for path in _places(specs)]]).encode())
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 (a Path may raise)
    return Path(state, "volery", "trusted", digest.hexdigest()[:32])


def _against_importing(named: CodeReference, specs: list[ModuleSpec], source: Path) -> str | None:
    top, places = specs[0].name, _places(specs)
    if named.module == "__main__":
        return None
    if "__main__" in named.module.split(".") or _is_standard(specs[0]):
        return "is not part of your project"
    if named.module in sys.modules:
        return None
    if any(map(is_installed, places)) or top == "volery":
        is_known = top in {*_BASES, *EXTRAS} or _is_built_on_ours(top)
        return None if is_known else "is neither in your project nor in a package for Gymnasium or Volery"
    if any(is_in_run_folder(str(place)) for place in places):
        return "lies in a run folder"
    if top not in sys.modules and any(source.is_relative_to(place) for place in _places(specs[:1])):
        return f"may have come with it, as both are in the folder {top}"
    is_script = named.kind != "environment" and places[-1].suffix == ".py"  # of which importing may set anything off
    mention = rb"\b%b\b|import \*" % re.escape(split_import_path(named.path)[1].encode())
    return "does not define it" if is_script and not re.search(mention, places[-1].read_bytes()) else None


def _against_calling(named: CodeReference, specs: list[ModuleSpec]) -> str | None:
    """An algorithm or network is called only if it has the right base class."""
    if named.kind in ("algorithm", "network"):
        return None
    from gymnasium import Env
    from gymnasium.vector import VectorEnv

    found = getattr(import_module(named.module, named.path), split_import_path(named.path)[1], None)
    if not callable(found) or (isinstance(found, type) and issubclass(found, Env | VectorEnv)):
        return None
    if inspect.isroutine(found) or isinstance(found, type):  # it may only have been imported there
        specs = _locate(found.__module__ or "builtins")
    return None if specs and _is_own(specs) else "is not part of your project"


def _locate(module: str) -> list[ModuleSpec]:
    """Of it and the packages that it is in, as far as they exist. Nothing is imported."""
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


def _places(specs: list[ModuleSpec]) -> list[Path]:
    """Each package's folders, and a module's file."""
    found = (spec.submodule_search_locations or [str(spec.origin)] * spec.has_location for spec in specs)
    return [Path(place).resolve() for places in found for place in places]


def _is_standard(spec: ModuleSpec) -> bool:
    library = Path(os.__file__).resolve().parent
    in_library = any(place.is_relative_to(library) and not is_installed(place) for place in _places([spec]))
    return in_library or spec.origin in ("built-in", "frozen")


def _is_own(specs: list[ModuleSpec]) -> bool:
    is_library = specs[0].name in ("gymnasium", "volery") or _is_standard(specs[0])
    return not is_library and not any(map(is_installed, _places(specs)))


def _is_built_on_ours(top: str) -> bool:
    needs = (line for name in metadata.packages_distributions().get(top, ()) for line in metadata.requires(name) or ())
    return any(re.split(r"[^\w.-]", line)[0].lower() in _BASES and "extra ==" not in line for line in needs)


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)
