"""Presets: the TOML files in `presets/`.

Each is a config file with two more keys: `envs`, the id patterns that select it by themselves, and `algorithms`,
which has a table of `algo` settings for each algorithm that needs its own.
"""

from fnmatch import fnmatchcase
from pathlib import Path

from volery.common.errors import UserError, nearest
from volery.config.keys import Flat, flatten, read_toml

_FILES = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}


def matching(env: str) -> list[str]:
    return [
        name
        for name, path in _FILES.items()
        if any(fnmatchcase(env, pattern) for pattern in read_toml(path).get("envs", ()))
    ]


def settings(name: str, algorithm: str) -> Flat:
    if name not in _FILES:
        raise UserError(f"there is no preset {name}.{nearest(name, _FILES)}\nChoose from {', '.join(_FILES)}.")
    table = read_toml(_FILES[name])
    table.pop("envs", None)
    own = table.pop("algorithms", {}).get(algorithm, {})
    return flatten(table, name) | flatten({"algo": own}, name)
