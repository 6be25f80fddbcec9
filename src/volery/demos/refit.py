"""From what `volery record` wrote for one run to the columns that another run stores."""

import math

import numpy as np

from volery.common.errors import UserError
from volery.common.spec import Array, Field, Spec
from volery.demos.columns import converted, usable, within_bounds
from volery.demos.file import Demos, schema


def refitted(demos: Demos, spec: Spec) -> Demos:
    rows, recorded, steps = {}, schema(demos.spec), ~demos.rows["first"]
    for name, field in schema(spec).items():
        if name not in recorded:
            raise UserError(f"it has no {name}, only {', '.join(demos.spec.observation)}.")
        column = _column(name, recorded[name], field, demos.rows[name])
        rows[name] = usable(name, field, column) if name != "action" else column
    rows["action"][steps] = within_bounds(spec.action, usable("action", spec.action, rows["action"][steps]))
    return Demos(spec, rows, demos.has_rewards)


def _column(name: str, recorded: Field, field: Field, column: Array) -> Array:
    if recorded.picture and field.picture:
        if _preparation(recorded) != _preparation(field):
            raise UserError(
                f"its {name} is {_preparation(recorded)}, but here it is {_preparation(field)}.\n"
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
        return converted(name, field, column)
    with np.errstate(over="ignore"):  # too large for float32 becomes infinite, which the caller refuses
        return column.astype(field.dtype, copy=False)


def _widened(dtype: str) -> str:
    return "float64" if dtype == "float32" else dtype


def _preparation(image: Field) -> str:
    assert image.picture
    return f"a {image.kind} image, {image.dtype} {image.shape}, from {image.picture.black} to {image.picture.white}"


def _raw_image(name: str, recorded: Field, column: Array) -> Array:
    """Undo `Picture.convert`, where all that it did was to move the channels."""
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
