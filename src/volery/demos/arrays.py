"""Steps in NumPy's files, one row for each."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from volery.common.errors import UserError
from volery.common.settings import normalize_key
from volery.common.spec import Array, Columns

_NAMES = {
    "obs": ("states", "state", "observations", "observation", "obs"),
    "action": ("actions", "action", "acts"),
    "next_obs": ("next_states", "next_state", "next_observations", "next_observation", "next_obs"),
    "ended": ("dones", "done", "ends", "end_flags"),
    "reward": ("rewards", "reward", "rews"),
    "terminated": ("terminated", "terminations", "terminals"),
    "truncated": ("truncated", "truncations", "timeouts"),
    "terminal": ("terminal",),
    "indices": ("indices",),
    "episode_starts": ("episode_starts", "episode_start"),
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names}
_IN_ONE_FILE = "obs", "action", "next_obs", "ended"


def read_arrays(path: Path) -> Columns:
    """By our names for them. A part of a nested observation keeps its keys, as in `next_obs/arm/angle`."""
    try:
        named = list(_named(path))
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise UserError(f"it cannot be read as NumPy arrays: {error}") from error
    parts: dict[str, list[Array]] = {}
    origins: dict[str, str] = {}
    for name, array in named:
        root, slash, keys = name.partition("/")
        if field := _field(name):
            if origins.setdefault(field, root) != root:
                raise UserError(f"it has both {origins[field]} and {root}, which mean the same.")
            parts.setdefault(field + slash + keys, []).append(np.atleast_1d(array))
    for name, arrays in parts.items():
        if len(shapes := {array.shape[1:] for array in arrays}) > 1:
            raise UserError(
                f"the arrays of {name} have rows of different shapes: {', '.join(map(str, sorted(shapes)))}."
            )
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}


def _field(name: str) -> str | None:
    root = name.partition("/")[0]
    return _FIELDS.get(normalize_key(root), root if root in _NAMES else None)


def _named(path: Path) -> Iterator[tuple[str, Array]]:
    """Arrays with other names are not read: the imitation library's `infos`, for one, is pickled."""
    if path.is_dir():
        for file in sorted(path.rglob("*.npy")):
            if _field(name := file.relative_to(path).with_suffix("").as_posix()):
                with file.open("rb") as stream:
                    yield from ((name, array) for array in _appended(stream))
    elif path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            unnamed = [name for name in archive.namelist() if re.fullmatch(r"arr_\d+\.npy", name)]  # by np.savez
            fields = dict(zip(unnamed, _in_turn(len(unnamed)), strict=True))
            for member in archive.namelist():
                if _field(name := fields.get(member, member.removesuffix(".npy"))):
                    with archive.open(member) as stream:
                        yield name, _read(stream)
    else:
        with path.open("rb") as stream:
            arrays = list(_appended(stream))
        yield from zip(_in_turn(len(arrays)), arrays, strict=True)


def _in_turn(count: int) -> tuple[str, ...]:
    if count % len(_IN_ONE_FILE):
        raise UserError(
            f"it holds {count} arrays without a name, and not four or a multiple of four.\n"
            "Save states, actions, next states and end flags in turn, or name each: in a .npz, or as files in a folder."
        )
    return _IN_ONE_FILE * (count // len(_IN_ONE_FILE))


def _appended(stream: IO[bytes]) -> Iterator[Array]:
    while stream.read(1):
        stream.seek(-1, 1)
        yield _read(stream)


def _read(stream: IO[bytes]) -> Array:
    start, npy = stream.tell(), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    if read_header(stream)[2].hasobject:
        raise UserError(
            "it holds pickled objects, which could run any code.\nSave arrays of numbers, a row for each step."
        )
    stream.seek(start)
    return npy.read_array(stream, allow_pickle=False)
