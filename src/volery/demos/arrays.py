"""Reading demonstrations from NumPy files (.npy, .npz or a folder of .npy), with one row for each step."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from volery.common.errors import UserError
from volery.common.settings import normalize_key
from volery.common.spec import Array, Columns

_ACCEPTED_NAMES = {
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
_CANONICAL_NAMES = {name: field for field, names in _ACCEPTED_NAMES.items() for name in names}
_UNNAMED_ORDER = "obs", "action", "next_obs", "ended"


def read_arrays(path: Path) -> Columns:
    """Returns the arrays by canonical name. A part of a nested observation keeps its keys: `next_obs/arm/angle`."""
    try:
        named = list(_read_named_arrays(path))
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise UserError(f"it cannot be read as NumPy arrays: {error}") from error
    parts: dict[str, list[Array]] = {}
    origins: dict[str, str] = {}
    for name, array in named:
        root, slash, keys = name.partition("/")
        if field := _canonical_name(name):
            if origins.setdefault(field, root) != root:
                raise UserError(f"it has both {origins[field]} and {root}, which mean the same.")
            parts.setdefault(field + slash + keys, []).append(np.atleast_1d(array))
    for name, arrays in parts.items():
        if len(shapes := {array.shape[1:] for array in arrays}) > 1:
            raise UserError(
                f"the arrays of {name} have rows of different shapes: {', '.join(map(str, sorted(shapes)))}."
            )
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}


def _canonical_name(name: str) -> str | None:
    root = name.partition("/")[0]
    return _CANONICAL_NAMES.get(normalize_key(root), root if root in _ACCEPTED_NAMES else None)


def _read_named_arrays(path: Path) -> Iterator[tuple[str, Array]]:
    """Arrays with unknown names are not read: the imitation library's `infos`, for one, is pickled."""
    if path.is_dir():
        for file in sorted(path.rglob("*.npy")):
            if _canonical_name(name := file.relative_to(path).with_suffix("").as_posix()):
                with file.open("rb") as stream:
                    yield from ((name, array) for array in _read_appended_arrays(stream))
    elif path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path) as archive:
            unnamed = [name for name in archive.namelist() if re.fullmatch(r"arr_\d+\.npy", name)]  # by np.savez
            fields = dict(zip(unnamed, _positional_names(len(unnamed)), strict=True))
            for member in archive.namelist():
                if _canonical_name(name := fields.get(member, member.removesuffix(".npy"))):
                    with archive.open(member) as stream:
                        yield name, _read_array(stream)
    else:
        with path.open("rb") as stream:
            arrays = list(_read_appended_arrays(stream))
        yield from zip(_positional_names(len(arrays)), arrays, strict=True)


def _positional_names(count: int) -> tuple[str, ...]:
    if count % len(_UNNAMED_ORDER):
        raise UserError(
            f"it holds {count} arrays without a name, and not four or a multiple of four.\n"
            "Save states, actions, next states and end flags in turn, or name each: in a .npz, or as files in a folder."
        )
    return _UNNAMED_ORDER * (count // len(_UNNAMED_ORDER))


def _read_appended_arrays(stream: IO[bytes]) -> Iterator[Array]:
    while stream.read(1):
        stream.seek(-1, 1)
        yield _read_array(stream)


def _read_array(stream: IO[bytes]) -> Array:
    start, npy = stream.tell(), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    if read_header(stream)[2].hasobject:
        raise UserError(
            "it holds pickled objects, which could run any code.\nSave arrays of numbers, a row for each step."
        )
    stream.seek(start)
    return npy.read_array(stream, allow_pickle=False)
