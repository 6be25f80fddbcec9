"""Presets: the TOML files in `presets/`.

Each is a config file with these further keys, all optional:

envs         the id patterns that select it by themselves
default_for  the algorithms for which they do, if not for all
only_for     the algorithms that may use it, if not all
algorithms   a table of `algo` settings for each algorithm that needs its own
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from volery.common.errors import UserError, nearest
from volery.config.keys import Flat, flatten, read_toml

_FILES = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}


def summaries() -> dict[str, str]:
    """Each file's first line."""
    return {
        name: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ") for name, path in _FILES.items()
    }


def matching(env: str, algorithm: str) -> list[str]:
    tables = {name: read_toml(path) for name, path in _FILES.items()}
    return [
        name
        for name, table in tables.items()
        if any(fnmatchcase(env.removeprefix("envpool:"), pattern) for pattern in table.get("envs", ()))
        and algorithm in table.get("default_for", [algorithm])
    ]


def in_order(names: Iterable[str]) -> list[str]:
    """Each once. A variant of an algorithm comes last, so that no protocol overwrites its published settings."""
    return sorted(dict.fromkeys(names), key=lambda name: name in _FILES and "only_for" in read_toml(_FILES[name]))


def settings(name: str, algorithm: str) -> Flat:
    if name not in _FILES:
        raise UserError(f"there is no preset {name}.{nearest(name, _FILES)}\nChoose from {', '.join(_FILES)}.")
    table = read_toml(_FILES[name])
    if algorithm not in (allowed := table.get("only_for", [algorithm])):
        raise UserError(f"the preset {name} is for {' and '.join(allowed)}, not for {algorithm}.")
    table = {key: value for key, value in table.items() if key not in ("envs", "default_for", "only_for")}
    own = table.pop("algorithms", {}).get(algorithm, {})
    return flatten(table, name) | flatten({"algo": own}, name)
