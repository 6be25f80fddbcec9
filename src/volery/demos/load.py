"""Loading what `--demos` names, in any format, as rows that fit the run's environment."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from volery.common.errors import UserError
from volery.common.locations import on_disk, storage_at
from volery.common.spec import MASK_COLUMN, MASK_KEY, Array, ArraySpec, Spec, mask_allows
from volery.demos import minari
from volery.demos.arrays import read_arrays
from volery.demos.columns import clip_to_bounds, convert_column, require_valid
from volery.demos.file import Demos, schema
from volery.demos.layouts import read_steps

_MISSING = "it does not exist. For a Minari dataset by its id, write minari:ID."


def load_demos(source: str, spec: Spec, time_limit: int | None, env_id: str | None = None) -> Demos:
    """`env_id` is the Gymnasium id of the run's environment, if it has one."""
    with naming_source(source), on_disk(source) as path:
        if folder := minari.data_folder(source, path):
            raw = minari.read_minari(folder, spec, env_id)
            demos = read_steps(raw, spec, time_limit, whole_episodes=True).demos(spec)
        elif holds_arrays(path):
            demos = read_steps(read_arrays(path), spec, time_limit).demos(spec)
        else:
            demos = fit_to_spec(Demos.read(path), spec)
        if not demos.steps:
            raise UserError("it holds no step whose next observation is known.")
        _refuse_masked_actions(demos)
    return demos


def require_source(source: str) -> None:
    """Checks only that it exists."""
    with naming_source(source):
        if not storage_at(source).exists() and not minari.data_folder(source, Path(source)):
            raise UserError(_MISSING)


@contextlib.contextmanager
def naming_source(source: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"--demos {source}: {error}") from error


def holds_arrays(path: Path) -> bool:
    """Whether it is NumPy's files, and not a recording."""
    if not path.exists():
        raise UserError(_MISSING)
    return path.is_dir() or path.suffix.lower() in (".npy", ".npz")


def _refuse_masked_actions(demos: Demos) -> None:
    """An action that its mask forbids has probability 0, so its loss would swamp every other."""
    steps = np.flatnonzero(~demos.rows["first"])
    if demos.spec.action.discrete and MASK_COLUMN in demos.rows:
        allowed = mask_allows(demos.rows[MASK_COLUMN][steps - 1], demos.spec.action, demos.rows["action"][steps])
        if not allowed.all():
            raise UserError(f"the action of step {allowed.argmin():,} is forbidden by that step's own {MASK_KEY}.")


def fit_to_spec(demos: Demos, spec: Spec) -> Demos:
    """Converts recorded demonstrations to the way in which this run stores observations and actions."""
    rows, recorded, steps = {}, schema(demos.spec), ~demos.rows["first"]
    for name, field in schema(spec).items():
        if name not in recorded:
            raise UserError(f"it has no {name}, only {', '.join(demos.spec.observation)}.")
        column = _fit_column(name, recorded[name], field, demos.rows[name])
        rows[name] = require_valid(name, field, column) if name != "action" else column
    rows["action"][steps] = clip_to_bounds(spec.action, require_valid("action", spec.action, rows["action"][steps]))
    return Demos(spec, rows, demos.has_rewards)


def _fit_column(name: str, recorded: ArraySpec, field: ArraySpec, column: Array) -> Array:
    if recorded.picture and field.picture:
        if _describe_image(recorded) != _describe_image(field):
            raise UserError(
                f"its {name} is {_describe_image(recorded)}, but here it is {_describe_image(field)}.\n"
                "Give the --pixels settings of the run that it was recorded from, or record it again."
            )
        return column
    same_dtype = _widened(recorded.raw_dtype or recorded.dtype) == _widened(field.raw_dtype or field.dtype)
    if recorded.raw_shape != field.raw_shape or not same_dtype:
        raise UserError(
            f"its {name} is {recorded.raw_dtype or recorded.dtype} {recorded.raw_shape}, "
            f"but here it is {field.raw_dtype or field.dtype} {field.raw_shape}.\n"
            "Use the environment and wrappers that it was recorded with."
        )
    if recorded.picture:
        return _raw_image(name, recorded, column)
    if field.picture:
        return convert_column(name, field, column)
    with np.errstate(over="ignore"):  # too large for float32 becomes infinite, which the caller refuses
        return column.astype(field.dtype, copy=False)


def _widened(dtype: str) -> str:
    return "float64" if dtype == "float32" else dtype


def _describe_image(image: ArraySpec) -> str:
    assert image.picture
    return f"a {image.kind} image, {image.dtype} {image.shape}, from {image.picture.black} to {image.picture.white}"


def _raw_image(name: str, recorded: ArraySpec, column: Array) -> Array:
    """Undo `ImageSpec.convert`, if all that it did was to move the channels."""
    picture = recorded.picture
    assert picture
    shape = picture.raw_shape
    planar = (*shape[:-3], *shape[-1:], *shape[-3:-1]) if picture.channels_last else shape
    if (
        (recorded.raw_dtype or recorded.dtype, recorded.dtype) != ("uint8", "uint8")
        or (picture.black, picture.white) != (0, 255)
        or recorded.shape != (math.prod(planar[:-2]), *planar[-2:])
    ):
        raise UserError(
            f"its {name} was scaled, resized or greyed as an image, which cannot be undone, and here it is a plain "
            "array.\nGive --pixels.smallest-image 8 and the other --pixels settings of the run that it was recorded "
            "from, or record it again."
        )
    images = column.reshape(len(column), *planar)
    return np.ascontiguousarray(np.moveaxis(images, -3, -1)) if picture.channels_last else images
