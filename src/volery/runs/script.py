"""The statements of a training script on which its environment, network or algorithm depends."""

import ast
from collections.abc import Iterator

_STARTS_A_RUN = {"train", "resume", "volery.train", "volery.resume"}
_REGISTERS = {"register", "gym.register", "gymnasium.register"}


def needed_by(names: set[str], script: list[ast.stmt]) -> list[ast.stmt]:
    """Those that define or change `names`, or register an environment, and those that they need in turn.

    The call that trains is left out, and so is what follows it, as those may change between a run's starts.
    """
    statements = list(_before_training(script))
    needed: list[ast.stmt] = []
    while more := [each for each in statements if each not in needed and (_registers(each) or _written(each) & names)]:
        needed += more
        names = names.union(*map(_mentioned, more))
    return [each for each in statements if each in needed]


def is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def called_name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _before_training(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    """With the blocks and functions that train opened up. A function trains later than where it is defined."""
    starts = [index for index, each in enumerate(block) if _trains(each) and not isinstance(each, ast.FunctionDef)]
    for statement in block[: max(starts, default=len(block)) + 1]:
        if _trains(statement) or is_main_guard(statement):
            yield from _before_training(getattr(statement, "body", []))
        else:
            yield statement


def _trains(statement: ast.stmt) -> bool:
    return bool(_calls(statement) & _STARTS_A_RUN)


def _calls(tree: ast.AST) -> set[str]:
    return {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}


def _registers(statement: ast.stmt) -> bool:
    return bool(_calls(statement) & _REGISTERS)


def _mentioned(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _written(node: ast.AST) -> set[str]:
    """The names that it binds, or whose values it may change."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.alias):
        return {(node.asname or node.name).partition(".")[0]}
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):  # as in rewards.update(goal=2)
        return set() if called_name(node.value) == "print" else _mentioned(node)
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        return _mentioned(node)
    return set().union(*map(_written, ast.iter_child_nodes(node)))
