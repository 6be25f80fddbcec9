"""Demonstrations as transitions, and their conversion to a stream of rows."""

from dataclasses import dataclass

import numpy as np

from volery.common.spec import Array, Columns, Spec
from volery.demos.file import Demos


@dataclass(frozen=True)
class DemoTransitions:
    """Demonstrated steps, with one row for each."""

    obs: Columns
    next_obs: Columns
    action: Array
    reward: Array | None
    terminated: Array
    ends: Array
    """True at each episode's last step, however it ended."""
    unknown: Array
    """True at those ends whose `next_obs` is not the episode's final observation."""

    def demos(self, spec: Spec) -> Demos:
        """Converts the transitions to a stream of rows.

        If a final observation is unknown and the step terminated, its own observation stands in, as nothing is
        bootstrapped from it. Any other such step is dropped, which truncates its episode at the last known observation.
        """
        dropped = self.unknown & ~self.terminated
        kept = np.flatnonzero(~dropped)
        ends = (self.ends | np.append(dropped[1:], False))[kept]
        starts, terminated, unknown = first_steps(ends), self.terminated[kept], self.unknown[kept]
        rows = {
            "action": self.action[kept],
            "reward": np.zeros(len(kept), np.float32) if self.reward is None else self.reward[kept],
            "terminated": terminated,
            "truncated": ends & ~terminated,
        }
        rows = {name: np.insert(column, starts, 0, axis=0) for name, column in rows.items()}
        rows["first"] = np.insert(np.zeros(len(kept), bool), starts, True)
        from_obs = np.insert(unknown, starts, True)
        step_of_row = np.insert(kept, starts, kept[starts])
        for name, obs in self.obs.items():
            rows[name] = self.next_obs[name][step_of_row]
            rows[name][from_obs] = obs[step_of_row[from_obs]]
        return Demos(spec, rows, self.reward is not None)


def first_steps(ends: Array) -> Array:
    """The index of each episode's first step. The last of `ends` must be true."""
    return np.flatnonzero(np.roll(ends, 1))


def lengths(ends: Array) -> Array:
    return np.diff(np.flatnonzero(ends), prepend=-1)
