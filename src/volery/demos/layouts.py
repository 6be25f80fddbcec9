"""Turning named arrays into transitions. Next observations may be given, implied by final observations, or absent."""

import numpy as np

from volery.common.errors import UserError
from volery.common.spec import Array, ArraySpec, Columns, Spec
from volery.demos import shifts
from volery.demos.columns import clip_to_bounds, convert_column
from volery.demos.ends import FLAG_EVERY_END_HINT, EndFlags, check_flags_suffice, check_lengths, per_step_column
from volery.demos.steps import DemoTransitions, lengths


def read_steps(raw: Columns, spec: Spec, time_limit: int | None, *, whole_episodes: bool = False) -> DemoTransitions:
    """`whole_episodes` says that the source keeps episodes apart, so that ends and next observations are right."""
    has_next_obs = any(name.partition("/")[0] == "next_obs" for name in raw)
    _check_names(raw, spec, has_next_obs)
    if not (count := len(raw["action"])):
        raise UserError("it holds no steps.")
    obs = {name: convert_column(name, leaf, raw[name]) for name, leaf in spec.observation.items()}
    action = clip_to_bounds(spec.action, convert_column("action", spec.action, raw["action"]))
    reward = per_step_column("reward", ArraySpec(dtype="float32"), raw["reward"], count) if "reward" in raw else None
    flags = EndFlags.read(raw, count, has_next_obs)
    ends = np.append(flags.flagged(count)[:-1], True)
    has_final_obs = not has_next_obs and any(len(column) != count for column in obs.values())
    if not (flags.columns or flags.listed is not None or has_final_obs):
        raise UserError(
            f"it has no end flags; it has {', '.join(raw)}.\n"
            f"Add dones, or terminals and timeouts. {FLAG_EVERY_END_HINT}"
        )
    unknown = np.zeros(count, bool)
    if has_next_obs:
        next_obs = {
            name: convert_column(f"next_{name}", leaf, raw[f"next_{name}"]) for name, leaf in spec.observation.items()
        }
        _check_rows(obs | {f"next_{name}": column for name, column in next_obs.items()}, count)
        compared = _at_common_precision(obs, raw), _at_common_precision(next_obs, raw)
        breaks = ~shifts.continues(*compared)
        ends[:-1] |= breaks  # a step that does not start from the one before opens an episode
        if not whole_episodes:
            unknown = shifts.find_shifted_ends(*compared, ends, flags.flagged(count))
            # Constant observations make the same transition within an episode as across two.
            if not unknown.any() and any((column != column[0]).any() for column in obs.values()):
                # Only a break shows that next observations are real, and so that an unflagged end would show.
                longest = _longest_flagged(flags, ends) if breaks.any() else flags.recorded_limit(ends)
                check_lengths(ends, time_limit, longest)
    elif has_final_obs:
        obs, next_obs = _split_next_obs(obs, ends)
        if flags.listed is None and not ends[:-1].any():  # it could be several episodes without final observations
            check_lengths(ends, time_limit)
    else:
        next_obs, unknown = {name: np.roll(column, -1, axis=0) for name, column in obs.items()}, ends
    if unknown.any():
        _refuse_reset_steps(reward, ends)
        check_flags_suffice(flags, ends, time_limit)
    return DemoTransitions(obs, next_obs, action, reward, flags.terminated(ends, time_limit), ends, unknown)


def _check_names(raw: Columns, spec: Spec, has_next_obs: bool) -> None:
    wanted = ["action", *spec.observation, *(f"next_{name}" for name in spec.observation if has_next_obs)]
    if missing := [name for name in wanted if name not in raw]:
        states = ", ".join("/".join(["states", *name.split("/")[1:]]) for name in spec.observation)
        raise UserError(
            f"it has no {missing[0]}; it has {', '.join(raw) or 'nothing that is known'}.\n"
            f"Save NumPy arrays named {states}, actions, and dones (or terminated and truncated). "
            "Add next_states only if the environment returned them."
        )


def _check_rows(columns: Columns, count: int) -> None:
    for name, column in columns.items():
        if len(column) != count:
            raise UserError(
                f"it has {len(column):,} rows of {name}, but {count:,} actions.\n"
                "Save the next states that the environment returned, a row for each step, or leave them out."
            )


def _at_common_precision(columns: Columns, raw: Columns) -> Columns:
    """A state saved as float32 must equal the same one saved as float64 among the next states."""
    with np.errstate(over="ignore"):
        return {
            name: column.astype(np.float32)
            if column.dtype == np.float64 and raw[name].dtype != raw[f"next_{name}"].dtype
            else column
            for name, column in columns.items()
        }


def _longest_flagged(flags: EndFlags, ends: Array) -> int:
    """A flag at the last row alone proves nothing: it is where a file of any number of episodes ends."""
    flagged = flags.flagged(len(ends))[ends]
    return int(lengths(ends)[flagged].max()) if flagged[:-1].any() else 0


def _split_next_obs(obs: Columns, ends: Array) -> tuple[Columns, Columns]:
    """Observations and next observations, from rows in which each episode has its final observation too."""
    count, episodes = len(ends), np.count_nonzero(ends)
    for name, column in obs.items():
        if len(column) != count + episodes:
            raise UserError(
                f"it has {len(column):,} rows of {name}, but {count:,} actions in {episodes:,} episodes.\n"
                f"Save the observation that each action was chosen from ({count:,} rows), or each episode's final "
                f"observation too ({count + episodes:,} rows). {FLAG_EVERY_END_HINT}"
            )
    rows = np.arange(count) + np.cumsum(ends) - ends
    return {name: x[rows] for name, x in obs.items()}, {name: x[rows + 1] for name, x in obs.items()}


def _refuse_reset_steps(reward: Array | None, ends: Array) -> None:
    """Gymnasium's vector environments spend the step after an end on the reset, and pay 0 for it."""
    if reward is not None and ends[:-1].any() and np.array_equal(reward == 0, np.append(False, ends[:-1])):
        raise UserError(
            "the step after each end pays 0, and no other does, so it is a vector environment's reset, which leads "
            "from one episode into the next.\nLeave those steps out. If they are real, add the next states that the "
            "environment returned."
        )
