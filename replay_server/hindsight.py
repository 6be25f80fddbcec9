"""Hindsight experience replay. Shards choose the new goals, and the learner computes their rewards and terminations."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numba import njit

from volery.common.replay import (
    ACHIEVED_GOAL,
    DESIRED_GOAL,
    ORIGINAL_GOAL,
    RELABELLED,
    BatchGroup,
    BatchSource,
    Hindsight,
    SampleWindow,
    ShardDirectory,
)
from volery.common.roles import Waiting
from volery.common.spec import Array, Columns, as_array
from volery.replay_server import episode_links
from volery.replay_server.episode_links import NO_ROW
from volery.replay_server.ring import RingBuffer

MAX_GOAL_DISTANCE = 1_000
"""A new goal is at most this many steps from its step, so that an endless episode costs no more than a long one."""


def relabel(ring: RingBuffer, rows: Array, samples: Columns, hindsight: Hindsight, rng: np.random.Generator) -> None:
    """Replaces the desired goal of some `samples`, which are the steps in `rows`, in every frame of both stacks."""
    stack, chosen = ring.layout.window.stack, rng.random(len(rows)) < hindsight.share
    samples |= {ORIGINAL_GOAL: ring.columns[DESIRED_GOAL].take(rows, 0), RELABELLED: chosen}
    rows, at = rows[chosen], np.flatnonzero(chosen)
    shares = np.ones(len(rows)) if hindsight.strategy == "final" else rng.random(len(rows))
    goal_rows = _goal_rows(ring.links, ring.oldest, rows, shares, hindsight.strategy == "episode")
    path = episode_links.trace(ring.links.previous, ring.links.following, rows, stack, 1)
    for name, frames in (DESIRED_GOAL, path[:, :-1]), (f"next_{DESIRED_GOAL}", path[:, 1:]):
        sources = np.where(frames == NO_ROW, NO_ROW, goal_rows[:, None])  # the padding of a stack stays zero
        goals = ring.columns[ACHIEVED_GOAL].take(sources if stack > 1 else sources[:, 0], 0)
        samples[name][at] = goals if isinstance(samples[name], type(goals)) else _like(samples[name], goals)


def _like(column: Array, values: Array) -> Array:
    """In a mirror of replay, a deduplicated column gives arrays and the others give tensors."""
    return as_array(values) if isinstance(column, np.ndarray) else column.new_tensor(values)


@njit(cache=True)
def _goal_rows(links: episode_links.EpisodeLinks, oldest: int, rows: Array, shares: Array, looks_back: bool) -> Array:
    """For each step, the row that lies its share of the way from that step, or its episode's first, to the last."""
    size, found = len(links.state), np.empty_like(rows)
    candidates = np.empty(2 * MAX_GOAL_DISTANCE + 1, np.int64)
    for i in range(len(rows)):
        count, serial = 0, links.previous[rows[i]]
        while looks_back and count < MAX_GOAL_DISTANCE and serial >= oldest and links.previous[serial % size] != NO_ROW:
            candidates[count], serial = serial % size, links.previous[serial % size]
            count += 1
        serial, limit = rows[i], count + MAX_GOAL_DISTANCE + 1
        while count < limit and serial != NO_ROW:
            candidates[count], serial = serial % size, links.following[serial % size]
            count += 1
        found[i] = candidates[min(int(shares[i] * count), count - 1)]
    return found


class Goals(Protocol):
    """A goal env's rules, for batches of achieved and desired goals."""

    def rewards(self, achieved: Array, desired: Array) -> Array: ...

    def terminations(self, achieved: Array, desired: Array) -> Array: ...

    def verify(self, achieved: Array, desired: Array, rewards: Array, terminated: Array, reward_limit: float) -> None:
        """Raises UserError if these rules are not the ones that the stored steps followed."""


@dataclass
class HindsightRewards:
    """A `BatchSource` that gives another's relabelled samples the reward and the discount of their new goal."""

    source: BatchSource
    goals: Goals
    window: SampleWindow
    starved: bool = False

    def poll(self, batches: int, shards: ShardDirectory) -> BatchGroup | Waiting:
        group, self.starved = self.source.poll(batches, shards), self.source.starved
        if isinstance(group, Waiting):
            return group
        columns, limit = group.columns, 1.0 if self.window.clip_rewards else np.inf
        reward, discount = columns["reward"], columns["discount"]
        original, relabelled = as_array(columns.pop(ORIGINAL_GOAL)), columns.pop(RELABELLED)
        achieved, desired = (as_array(columns[f"next_{name}"]) for name in (ACHIEVED_GOAL, DESIRED_GOAL))
        if self.window.stack > 1:
            achieved, desired = achieved[:, :, -1], desired[:, :, -1]
        was_terminal = discount == 0
        self.goals.verify(achieved[0], original[0], reward[0], was_terminal[0], limit)

        # An episode that ended for another reason than its goal, such as a fall, ends with any goal.
        is_terminal = relabelled & was_terminal
        is_terminal[is_terminal] = ~self.goals.terminations(achieved[is_terminal], original[is_terminal])
        is_terminal[relabelled] |= self.goals.terminations(achieved[relabelled], desired[relabelled])
        reward[relabelled] = self.goals.rewards(achieved[relabelled], desired[relabelled]).clip(-limit, limit)
        discount[relabelled] = self.window.discount * ~is_terminal[relabelled]
        return group
