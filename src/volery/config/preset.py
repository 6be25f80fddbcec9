"""Presets: the TOML files in `presets/`.

Each is a config file with these further keys, all optional:

envs         patterns of the env ids for which the preset is applied automatically
default_for  the algorithms for which it is applied automatically (default: all)
only_for     the algorithms that may use it (default: all)
brings       the presets that it adds, if their `envs` match
algorithms   a table of `algo` settings for each algorithm that needs its own
with_preset  a table of `algo` settings for each other preset, applied when that one is in use too
with_images  the `algo` settings that are applied if the observation has an image
per_env      for each algorithm, the settings that are multiplied by the run's number of environments
over_envs    for each algorithm, the settings that are divided by that number

An imitation algorithm also gets the settings of its learner.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from volery.common.errors import UserError, did_you_mean
from volery.config.keys import FlatSettings, flatten, read_toml

_FILES = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
_PRESET_KEYS = {"envs", "default_for", "only_for", "brings", "algorithms", "with_preset", "with_images"}
_PRESET_KEYS |= {"per_env", "over_envs"}


def summaries() -> dict[str, str]:
    """Each preset's description, which is the first line of its file."""
    return {
        name: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ") for name, path in _FILES.items()
    }


def matching(env: str, algorithm: str) -> list[str]:
    """The presets that are applied automatically."""
    return [
        name for name in _FILES if _matches_env(name, env) and algorithm in _table(name).get("default_for", [algorithm])
    ]


def brought_by(names: Iterable[str], env: str) -> list[str]:
    return [other for name in names for other in _table(name).get("brings", ()) if _matches_env(other, env)]


def in_order(names: Iterable[str]) -> list[str]:
    """Sorts and deduplicates. Algorithm variants come last, so that no other preset overrides their settings."""
    return sorted(dict.fromkeys(names), key=lambda name: "only_for" in _table(name))


def settings(
    name: str,
    algorithm: str,
    learners: Sequence[str],
    in_use: Collection[str],
    envs: int | None = None,
    has_images: bool = False,
) -> FlatSettings:
    """The preset's settings for this algorithm.

    `learners` are the learners that an imitation algorithm may have. A learner's table applies only if it is the only
    one in that list.
    """
    table = _table(name)
    if not {algorithm, *learners} & set(allowed := table.get("only_for", [algorithm])):
        over = f" over {' or '.join(learners)}" * bool(learners)
        raise UserError(f"the preset {name} is for {' and '.join(allowed)}, not for {algorithm}{over}.")
    names = [*learners, algorithm] if len(learners) == 1 else [algorithm]
    algo_tables = [table.get("algorithms", {}).get(each, {}) for each in names]
    algo_tables += [values for other, values in table.get("with_preset", {}).items() if other in in_use]
    algo_tables += [table.get("with_images", {})] * has_images
    shared = flatten({key: value for key, value in table.items() if key not in _PRESET_KEYS}, name)
    for each in names if envs else ():
        per_env, over_envs = (flatten(table.get(kind, {}).get(each, {}), name) for kind in ("per_env", "over_envs"))
        shared |= {key: value * envs for key, value in per_env.items()}
        shared |= {key: value / envs for key, value in over_envs.items()}
    return shared | {f"algo.{key}": value for values in algo_tables for key, value in values.items()}


@functools.cache
def _table(name: str) -> dict[str, Any]:
    if name not in _FILES:
        raise UserError(f"there is no preset {name}.{did_you_mean(name, _FILES)}\nChoose from {', '.join(_FILES)}.")
    return read_toml(_FILES[name])


def _matches_env(name: str, env: str) -> bool:
    return any(fnmatchcase(env.removeprefix("envpool:"), pattern) for pattern in _table(name).get("envs", ()))
