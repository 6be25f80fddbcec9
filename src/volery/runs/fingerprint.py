"""A fingerprint of the user's own code that a run depends on, to notice when it has been edited."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from volery.common.python_objects import UNNAMED, describe_object
from volery.common.user_code import is_installed
from volery.config.experiment import Experiment

CodeFingerprint = dict[str, str]
"""A hash for each module. Comments, docstrings and layout do not change it."""

_LIBRARIES = {"volery", "gymnasium", "gymnasium_robotics", "ale_py", "envpool", "torch", "kornia"}
_MAIN = "__main__"
_TRAINING_CALLS = {"train", "resume", "volery.train", "volery.resume"}
_REGISTER_CALLS = {"register", "gym.register", "gymnasium.register"}


def fingerprint(experiment: Experiment) -> CodeFingerprint:
    """Hashes the modules that the settings name, and those that they import from their package or the project."""
    config = experiment.config
    paths = [config.env, config.algorithm, config.algo.network or "", *(str(each["name"]) for each in config.wrappers)]
    paths += experiment.env_classes
    named = {
        *config.modules,
        *experiment.env_factory.name.modules,
        *(path.partition(":")[0] for path in experiment.env_classes),
    }
    packages = {name.partition(".")[0] for name in named} - _LIBRARIES
    found, queue, seen = {}, sorted(named - {_MAIN}), set()
    in_main = {path.partition(":")[2].partition(".")[0] for path in paths if path.startswith(f"{_MAIN}:")}
    if statements := needed_by(in_main, _main_statements()):
        found[_MAIN] = _digest(statements)
        queue += _imports(statements, "")
    while queue:
        if (name := queue.pop()) in seen or not (file := _user_source_file(name, packages)):
            continue
        seen.add(name)
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        found[name], imported = _hash_and_imports(file.read_bytes(), package)
        queue += [*imported, name.rpartition(".")[0]]
    if config.env.startswith(UNNAMED):
        described = repr(describe_object(experiment.env_factory.objects[config.env]))
        found[config.env] = hashlib.sha256(described.encode(errors="replace")).hexdigest()[:16]
    return dict(sorted(found.items()))


def changed_modules(before: CodeFingerprint, now: CodeFingerprint) -> list[str]:
    return sorted({name for name, _ in before.items() ^ now.items()})


def _user_source_file(name: str, packages: Collection[str]) -> Path | None:
    """Finds a module of the user's without importing anything, as their code may import it only later."""
    top, *rest = name.split(".")
    spec = None
    with contextlib.suppress(ValueError):  # a module that was made in memory has no spec
        spec = None if top in _LIBRARIES or top in sys.stdlib_module_names or not top else importlib.util.find_spec(top)
    if spec is None:
        return None
    bases = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
    files = [file for base in bases for file in (base / "__init__.py", base.with_suffix(".py"))]
    files = files if bases or rest or not spec.origin else [Path(spec.origin)]
    file = next((file for file in files if file.suffix == ".py" and file.is_file()), None)
    return file if file and (top in packages or not is_installed(file)) else None


@functools.lru_cache(maxsize=4096)
def _hash_and_imports(source: bytes, package: str) -> tuple[str, list[str]]:
    try:
        statements = [each for each in _statements(source) if not is_main_guard(each)]
    except (SyntaxError, ValueError):  # in a module that is never imported
        return hashlib.sha256(source).hexdigest()[:16], []
    return _digest(statements), list(_imports(statements, package))


def _statements(source: str | bytes) -> list[ast.stmt]:
    """Parses a module, and drops its docstrings."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                each for each in body if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
            ]
    return tree.body


def _digest(statements: list[ast.stmt]) -> str:
    return hashlib.sha256("\n".join(map(ast.unparse, statements)).encode(errors="replace")).hexdigest()[:16]


def _imports(statements: list[ast.stmt], package: str) -> Iterator[str]:
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                yield (base := importlib.util.resolve_name("." * node.level + (node.module or ""), package))
                yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and called_name(node) == "import_module":
            yield from (str(each.value) for each in node.args[:1] if isinstance(each, ast.Constant))


def _main_statements() -> list[ast.stmt]:
    try:
        return _statements(inspect.getsource(sys.modules[_MAIN]))
    except (OSError, TypeError, SyntaxError):  # a notebook has no file
        return []


def needed_by(names: set[str], script: list[ast.stmt]) -> list[ast.stmt]:
    """The script's statements that define or change `names` or register an environment, and their dependencies.

    The call that trains is left out, and so is what follows it, as those may change between a run's starts.
    """
    statements = list(_before_training(script))
    needed: list[ast.stmt] = []
    while more := [
        each for each in statements if each not in needed and (_registers(each) or _written_names(each) & names)
    ]:
        needed += more
        names = names.union(*map(_mentioned_names, more))
    return [each for each in statements if each in needed]


def is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def called_name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _before_training(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields the statements before the last call that trains, descending into blocks and functions that contain one.

    Defining a function that trains does not count as such a call, as it runs later.
    """
    starts = [index for index, each in enumerate(block) if _trains(each) and not isinstance(each, ast.FunctionDef)]
    for statement in block[: max(starts, default=len(block)) + 1]:
        if _trains(statement) or is_main_guard(statement):
            yield from _before_training(getattr(statement, "body", []))
        else:
            yield statement


def _trains(statement: ast.stmt) -> bool:
    return bool(_calls(statement) & _TRAINING_CALLS)


def _calls(tree: ast.AST) -> set[str]:
    return {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}


def _registers(statement: ast.stmt) -> bool:
    return bool(_calls(statement) & _REGISTER_CALLS)


def _mentioned_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _written_names(node: ast.AST) -> set[str]:
    """The names that the node binds, or whose values it may change."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.alias):
        return {(node.asname or node.name).partition(".")[0]}
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):  # as in rewards.update(goal=2)
        return set() if called_name(node.value) == "print" else _mentioned_names(node)
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        return _mentioned_names(node)
    return set().union(*map(_written_names, ast.iter_child_nodes(node)))
