"""Checking one array of demonstrations against the environment's `ArraySpec`, and converting it."""

import numpy as np

from volery.common.errors import UserError
from volery.common.spec import Array, ArraySpec, action_limits


def convert_column(name: str, field: ArraySpec, raw: Array) -> Array:
    """Converts rows from the form in which the environment returns them to the form in which they are stored."""
    if raw.dtype.kind not in "biuf":
        raise UserError(f"its {name} holds {raw.dtype}, and not numbers.")
    _check_shape(name, field, raw)
    raw = raw.reshape(len(raw), *field.raw_shape)
    with np.errstate(all="ignore"):
        if not field.picture and np.dtype(field.dtype).kind != "f" and (lost := raw.astype(field.dtype) != raw).any():
            raise UserError(f"its {name} holds {raw[lost][0]}, which is not a valid {field.dtype}.")
        try:
            return require_valid(name, field, field.stored(raw))
        except ValueError as error:
            raise UserError(f"its {name} cannot be used: {error}.") from error


def _check_shape(name: str, field: ArraySpec, raw: Array) -> None:
    given, wanted = (
        [n for n in shape if n != 1] for shape in (raw.shape[1:], field.raw_shape)
    )  # ignore axes of size 1
    if given == wanted:
        return
    message = f"each {name} has the shape {raw.shape[1:]}, but the environment's has {field.raw_shape}."
    if given[1:] == wanted:
        message += (
            "\nArrays shaped [episodes, steps, ...] or [steps, envs, ...] are not read: their order and padding are "
            "unknown.\nSave one episode after another, a row for each step, with terminals or timeouts true at each "
            "episode's last step."
        )
    raise UserError(message)


def require_valid(name: str, field: ArraySpec, column: Array) -> Array:
    if problem := field.problem(column):
        raise UserError(f"its {name} {problem}.")
    return column


def clip_to_bounds(action: ArraySpec, column: Array) -> Array:
    """Clips actions that are outside the bounds by a rounding error. Raises UserError for any that are further out."""
    flat, low, high = column.reshape(len(column), action.size), np.array(action.low), np.array(action.high)
    lowest, highest = action_limits(action)
    if len(outside := np.argwhere((flat < lowest) | (flat > highest))):
        step, part = outside[0]
        raise UserError(
            f"the action of step {step:,} is {flat[step, part]:g}, "
            f"outside the bounds {low[part]:g} to {high[part]:g}.\n"
            "Give actions in the environment's units, clipped as it would clip them."
        )
    return flat.clip(low, high).astype(column.dtype).reshape(column.shape)
