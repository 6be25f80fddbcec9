"""Where demonstrated episodes end, and how: from the flags, and against the environment's time limit."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from volery.common.errors import UserError
from volery.common.spec import Array, ArraySpec, Columns
from volery.demos.columns import convert_column
from volery.demos.steps import first_steps, lengths

_FLAG = ArraySpec(dtype="bool")
_PER_STEP_FLAGS = "terminated", "truncated", "ended"
FLAG_EVERY_END_HINT = "Set terminals or timeouts at the last step of every episode."


@dataclass(frozen=True)
class EndFlags:
    """What a file says about where its episodes end."""

    columns: Columns
    """The columns of `_PER_STEP_FLAGS` that the file has."""
    listed: Array | None
    """True at each episode's last step, if the file lists its episodes by `indices` or `episode_starts`."""

    @classmethod
    def read(cls, raw: Columns, count: int, has_next_obs: bool) -> Self:
        columns = {name: per_step_column(name, _FLAG, raw[name], count) for name in _PER_STEP_FLAGS if name in raw}
        listed = None
        if columns and has_next_obs:  # these are complete, so arrays with the names below may mean anything
            if np.shape(starts := raw.get("episode_starts", ())) == (count,) and np.isin(starts, (0, 1)).all():
                listed = np.append(np.asarray(starts[1:], bool), True)
            return cls(columns, listed)
        if "indices" in raw:
            listed = _ends_from_indices(raw["indices"], count)
        elif "episode_starts" in raw:
            listed = np.append(per_step_column("episode_starts", _FLAG, raw["episode_starts"], count)[1:], True)
        if "terminal" in raw and not columns.keys() & {"terminated", "ended"}:
            # The imitation library sets it at a time limit too, so it is one flag for both.
            columns["ended"] = _terminal_per_step(convert_column("terminal", _FLAG, raw["terminal"]), listed, count)
        return cls(columns, listed)

    def flagged(self, count: int) -> Array:
        ends = np.zeros(count, bool)
        for column in self.columns.values():
            ends |= column
        if self.listed is not None:
            ends[:-1] |= self.listed[:-1]
        return ends

    def recorded_limit(self, ends: Array) -> int:
        """The time limit that the file shows, by listing its episodes or by timeouts at one length. Otherwise 0."""
        if self.listed is not None and self.listed[:-1].any():
            return int(lengths(ends).max())
        timed_out = self.columns.get("truncated", np.zeros_like(ends))[ends]
        limits = np.unique(lengths(ends)[:-1][timed_out[:-1]])
        return int(limits[0]) if len(limits) == 1 else 0

    def terminated(self, ends: Array, time_limit: int | None) -> Array:
        if "terminated" in self.columns:
            return self.columns["terminated"]
        terminated = self.columns.get("ended", np.zeros_like(ends)).copy()
        at_limit = lengths(ends) == time_limit
        if "truncated" in self.columns:
            terminated &= ~self.columns["truncated"]
        elif "ended" in self.columns:  # one flag for both: an episode as long as the time limit met that limit
            terminated[ends] &= ~at_limit
        elif not at_limit[: -1 if len(at_limit) > 1 else None].all():  # the last of several may be unfinished
            raise UserError(
                "it does not say whether its episodes ended in a terminal state or were cut off.\n"
                "Add terminals and timeouts, a row for each step, with one of them true at each episode's last step."
            )
        return terminated


def per_step_column(name: str, field: ArraySpec, raw: Array, count: int) -> Array:
    column = convert_column(name, field, raw)
    if len(column) != count:
        raise UserError(f"it has {len(column):,} rows of {name}, but {count:,} actions.\nSave a row for each step.")
    return column


def _ends_from_indices(indices: Array, count: int) -> Array:
    if indices.ndim != 1 or indices.dtype.kind not in "iuf" or not _are_valid_starts(indices.astype(float), count):
        raise UserError(
            f"its indices do not split {count:,} actions into episodes.\n"
            "Give the row of actions at which each episode but the first starts, in rising order."
        )
    ends = np.zeros(count, bool)
    ends[indices.astype(int) - 1] = ends[-1] = True
    return ends


def _are_valid_starts(indices: Array, count: int) -> bool:
    return bool((np.diff(indices, prepend=0, append=count) > 0).all() and not (indices % 1).any())


def _terminal_per_step(terminal: Array, listed: Array | None, count: int) -> Array:
    if len(terminal) == count:
        return terminal
    last = [count - 1] if listed is None else np.flatnonzero(listed)
    if len(terminal) != len(last):
        raise UserError(
            f"it has {len(terminal):,} rows of terminal, but {len(last):,} episodes and {count:,} actions.\n"
            "Give a flag for each episode, and as indices the row at which each episode but the first starts."
        )
    ended = np.zeros(count, bool)
    ended[last] = terminal
    return ended


def check_lengths(ends: Array, time_limit: int | None, longest: int = 0) -> None:
    """Raises UserError for an episode that is longer than both the time limit and `longest`: it must be several."""
    if time_limit and (too_long := lengths(ends) > max(time_limit, longest)).any():
        episode = too_long.argmax()
        raise UserError(
            f"the {lengths(ends)[episode]:,} steps from step {first_steps(ends)[episode]:,} have no end between them, "
            f"but the environment's time limit is {time_limit:,}, so a step may lead into the next episode.\n"
            f"{FLAG_EVERY_END_HINT} "
            "If it is one episode, give the environment the time limit that it was recorded under."
        )


def check_flags_suffice(flags: EndFlags, ends: Array, time_limit: int | None) -> None:
    """Without real next observations, nothing but a flag shows where an episode ends."""
    if not time_limit and not flags.flagged(len(ends)).any():
        raise UserError(
            f"no step is flagged as an end, so it is unknown where its episodes end.\n{FLAG_EVERY_END_HINT}"
        )
    check_lengths(ends, time_limit, flags.recorded_limit(ends))
