"""From whatever `--demos` names to rows that are known to fit the environment."""

from pathlib import Path

import numpy as np

from volery.common import masks
from volery.common.errors import UserError
from volery.common.spec import Array, Columns, Field, Spec
from volery.demos import minari
from volery.demos.arrays import read_arrays
from volery.demos.file import Demos, schema

_ACTION_SLACK = 1e-3  # of the range, for rounding


def load_demos(source: str, spec: Spec, time_limit: int | None) -> Demos:
    path = Path(source).expanduser()
    try:
        if folder := minari.data_folder(source):
            demos = _from_steps(minari.read_minari(folder, spec), spec, time_limit)
        elif not path.exists():
            raise UserError("it does not exist. For a Minari dataset by its id, write minari:ID.")
        elif path.is_dir() or path.suffix.lower() in (".npy", ".npz"):
            demos = _from_steps(read_arrays(path), spec, time_limit)
        else:
            demos = _refitted(Demos.read(path), spec)
        if not demos.steps:
            raise UserError("it holds no step.")
        _refuse_forbidden(demos)
    except UserError as error:
        raise UserError(f"--demos {source}: {error}") from error
    return demos


def _refuse_forbidden(demos: Demos) -> None:
    """Such an action has no probability, so its loss would swamp every other."""
    steps = np.flatnonzero(~demos.rows["first"])
    if demos.spec.action.discrete and masks.COLUMN in demos.rows:
        allowed = masks.allows(demos.rows[masks.COLUMN][steps - 1], demos.spec.action, demos.rows["action"][steps])
        if not allowed.all():
            raise UserError(f"the action of step {allowed.argmin():,} is forbidden by that step's own {masks.KEY}.")


def _refitted(demos: Demos, spec: Spec) -> Demos:
    """Images are stored as they were prepared, so they must have been prepared alike."""
    rows, steps = {}, ~demos.rows["first"]
    for name, field in schema(spec).items():
        if name not in demos.rows:
            raise UserError(f"it has no {name}, only {', '.join(demos.spec.observation)}.")
        if (column := demos.rows[name]).shape[1:] != field.shape or column.dtype != field.dtype:
            raise UserError(
                f"its {name} is {column.dtype} {column.shape[1:]}, but here it is {field.dtype} {field.shape}."
            )
        rows[name] = _usable(name, field, column) if name != "action" else column
    rows["action"][steps] = _within_bounds(spec.action, _usable("action", spec.action, rows["action"][steps]))
    return Demos(spec, rows, demos.has_rewards)


def _from_steps(raw: Columns, spec: Spec, time_limit: int | None) -> Demos:
    wanted = {"action": spec.action} | {
        f"{when}{name}": leaf for name, leaf in spec.observation.items() for when in ("", "next_")
    }
    flags: list[str] = [name for name in ("terminated", "truncated", "ended") if name in raw] or ["ended"]
    wanted |= dict.fromkeys(flags, Field(dtype="bool")) | (
        {"reward": Field(dtype="float32")} if "reward" in raw else {}
    )
    if missing := [name for name in wanted if name not in raw]:
        states = ", ".join(name.replace("obs", "states", 1) for name in spec.observation)
        raise UserError(
            f"it has no {missing[0]}; it has {', '.join(raw) or 'nothing that is known'}.\n"
            f"Name the arrays {states}, the same with next_states, actions, and dones (or terminated and truncated)."
        )
    steps = {name: _converted(name, field, raw[name], len(raw["action"])) for name, field in wanted.items()}
    steps["action"], count = _within_bounds(spec.action, steps["action"]), len(steps["action"])
    if not count:
        raise UserError("it holds no step.")

    ends = np.logical_or.reduce([steps[name] for name in flags])
    for name in spec.observation:  # where a step does not start from the one before, that episode was cut off
        ends[:-1] |= (
            (steps[name][1:] != steps[f"next_{name}"][:-1]).reshape(count - 1, spec.observation[name].size).any(axis=1)
        )
    ends[-1] = True
    starts = np.flatnonzero(np.roll(ends, 1))
    never = np.zeros(count, bool)
    terminated = steps.get("terminated", steps.get("ended", never) & ~steps.get("truncated", never))
    if flags == ["ended"]:  # one flag for both: an episode as long as the time limit met that limit
        terminated[ends] &= np.diff(starts, append=count) != time_limit
    later = {name: steps[f"next_{name}"] for name in spec.observation}
    rows = later | {"action": steps["action"], "reward": steps.get("reward", np.zeros(count, np.float32))}
    rows |= {"terminated": terminated, "truncated": ends & ~terminated, "first": np.zeros(count, bool)}
    resets = {name: steps[name][starts] for name in spec.observation} | {"first": True}
    return Demos(
        spec, {name: np.insert(x, starts, resets.get(name, 0), axis=0) for name, x in rows.items()}, "reward" in raw
    )


def _converted(name: str, field: Field, raw: Array, count: int) -> Array:
    raw = np.asarray(raw)
    if raw.dtype.kind not in "biuf":
        raise UserError(f"its {name} holds {raw.dtype}, and not numbers.")
    if len(raw) != count:
        raise UserError(f"it has {len(raw):,} rows of {name}, but {count:,} actions.")
    if [n for n in raw.shape[1:] if n != 1] != [n for n in field.raw_shape if n != 1]:  # a column of one is as good
        raise UserError(f"each {name} has the shape {raw.shape[1:]}, but the environment's has {field.raw_shape}.")
    try:
        with np.errstate(all="ignore"):
            stored = field.stored(raw := raw.reshape(count, *field.raw_shape))
    except ValueError as error:
        raise UserError(f"its {name} cannot be used: {error}.") from error
    if not field.picture and stored.dtype.kind != "f" and (stored != raw).any():
        raise UserError(f"its {name} holds {raw[stored != raw][0]}, which is no {field.dtype}.")
    return _usable(name, field, stored)


def _usable(name: str, field: Field, column: Array) -> Array:
    if problem := field.problem(column):
        raise UserError(f"its {name} {problem}.")
    return column


def _within_bounds(action: Field, column: Array) -> Array:
    flat, low, high = column.reshape(len(column), action.size), np.array(action.low), np.array(action.high)
    slack = _ACTION_SLACK * np.minimum(high - low, 1e3 * np.maximum(1, np.minimum(abs(low), abs(high))))
    if len(outside := np.argwhere((flat < low - slack) | (flat > high + slack))):
        step, part = outside[0]
        raise UserError(
            f"the action of step {step:,} is {flat[step, part]:g}, "
            f"outside the bounds {low[part]:g} to {high[part]:g}.\n"
            "Give actions in the environment's units, clipped as it would clip them."
        )
    return flat.clip(low, high).astype(column.dtype).reshape(column.shape)
