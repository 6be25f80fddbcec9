"""Presets: the TOML files in `presets/`.

Each is a config file with these further keys, all optional:

envs         the id patterns that select it by themselves
default_for  the algorithms for which they do, if not for all
only_for     the algorithms that may use it, if not all
brings       the presets that it adds, where their `envs` match
algorithms   a table of `algo` settings for each algorithm that needs its own
with_preset  the same for when another preset is in use

An imitation algorithm counts as its learner too.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from volery.common.errors import UserError, did_you_mean
from volery.config.keys import FlatSettings, flatten, read_toml

_FILES = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
_OWN_KEYS = "envs", "default_for", "only_for", "brings", "algorithms", "with_preset"


def summaries() -> dict[str, str]:
    """Each file's first line."""
    return {
        name: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ") for name, path in _FILES.items()
    }


def matching(env: str, algorithm: str) -> list[str]:
    return [name for name in _FILES if _is_for(name, env) and algorithm in _table(name).get("default_for", [algorithm])]


def brought_by(names: Iterable[str], env: str) -> list[str]:
    return [other for name in names for other in _table(name).get("brings", ()) if _is_for(other, env)]


def in_order(names: Iterable[str]) -> list[str]:
    """Each once. A variant of an algorithm comes last, so that no protocol overwrites its published settings."""
    return sorted(dict.fromkeys(names), key=lambda name: "only_for" in _table(name))


def settings(name: str, algorithm: str, learners: Sequence[str], in_use: Collection[str]) -> FlatSettings:
    """`learners` are those that an imitation algorithm may have. Their tables count once only one is left."""
    table = _table(name)
    if not {algorithm, *learners} & set(allowed := table.get("only_for", [algorithm])):
        over = f" over {' or '.join(learners)}" * bool(learners)
        raise UserError(f"the preset {name} is for {' and '.join(allowed)}, not for {algorithm}{over}.")
    names = [*learners, algorithm] if len(learners) == 1 else [algorithm]
    own = [table.get("algorithms", {}).get(each, {}) for each in names]
    own += [values for other, values in table.get("with_preset", {}).items() if other in in_use]
    shared = flatten({key: value for key, value in table.items() if key not in _OWN_KEYS}, name)
    return shared | {f"algo.{key}": value for values in own for key, value in values.items()}


@functools.cache
def _table(name: str) -> dict[str, Any]:
    if name not in _FILES:
        raise UserError(f"there is no preset {name}.{did_you_mean(name, _FILES)}\nChoose from {', '.join(_FILES)}.")
    return read_toml(_FILES[name])


def _is_for(name: str, env: str) -> bool:
    return any(fnmatchcase(env.removeprefix("envpool:"), pattern) for pattern in _table(name).get("envs", ()))
