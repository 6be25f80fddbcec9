"""The numba kernels that link the rows of a ring buffer into episodes.

Every row gets the next *serial* and lives at `serial % size`. Serials are never reused, so a link or a key that
points below `oldest` is known to be stale.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from volery.common.spec import Array

NO_ROW = -1
MISSING = -2  # the episode has earlier rows, but this shard never had them

NOT_A_STEP, PENDING, READY = 0, 1, 2
"""A row's state. A step is pending until its window is complete."""


class EpisodeLinks(NamedTuple):
    """For each row: the serials of the previous and the next row of its episode, and its state."""

    previous: Array
    following: Array
    state: Array


def new_links(size: int) -> EpisodeLinks:
    return EpisodeLinks(np.zeros(size, np.int64), np.zeros(size, np.int64), np.zeros(size, np.uint8))


@njit(cache=True)
def append(
    links: EpisodeLinks, oldest: int, end: int, stack: int, horizon: int, tails: Array, positions: Array, ready: Array
) -> tuple[int, int]:
    """Chain new rows to their streams. Returns how many steps were added and how many rows were put in `ready`.

    positions: [5, rows], each row's env, index, first, counted, and whether it ends its episode.
    tails: [envs, 2], the serial and index of each stream's last row. Updated in place.
    """
    size = len(links.state)
    added = found = 0
    for i in range(positions.shape[1]):
        env, index, first = positions[0, i], positions[1, i], positions[2, i]
        serial, tail = end + i, tails[env, 0]
        row = serial % size
        links.following[row] = NO_ROW
        if tail != NO_ROW and tails[env, 1] + 1 == index and not first:
            links.previous[row] = tail
            if tail >= oldest:
                links.following[tail % size] = serial
        else:
            links.previous[row] = NO_ROW if first else MISSING
            found = release(links, oldest, tail, 0, horizon, ready, found)
        tails[env, 0], tails[env, 1] = serial, index

        links.state[row] = NOT_A_STEP
        if positions[3, i]:
            earlier = serial
            for _ in range(stack):
                if earlier >= oldest:
                    earlier = links.previous[earlier % size]
            if earlier >= oldest or earlier == NO_ROW:  # otherwise a frame of its stack is evicted or missing
                links.state[row] = PENDING
                added += 1
        found = release(links, oldest, serial, 0 if positions[4, i] else horizon - 1, horizon, ready, found)
    return added, found


@njit(cache=True)
def release(links: EpisodeLinks, oldest: int, serial: int, start: int, stop: int, ready: Array, found: int) -> int:
    """Make ready the pending steps that lie `start` to `stop - 1` rows before `serial`. Appends them to `ready`."""
    for distance in range(stop):
        if serial < oldest:
            break
        row = serial % len(links.state)
        if distance >= start and links.state[row] == PENDING:
            links.state[row] = READY
            ready[found] = row
            found += 1
        serial = links.previous[row]
    return found


@njit(cache=True)
def evict(links: EpisodeLinks, oldest: int, stack: int, excess: int, evicted: Array) -> tuple[int, int]:
    """Drop the oldest rows, and each step that has one of them in its stack, until `excess` steps are gone.

    Returns the new oldest serial and how many rows were put in `evicted`.
    """
    size = len(links.state)
    found = 0
    while found < excess:
        serial = oldest
        oldest += 1
        for _ in range(stack):
            serial = links.following[serial % size]
            if serial == NO_ROW:
                break
            if links.state[serial % size] != NOT_A_STEP:
                links.state[serial % size] = NOT_A_STEP
                evicted[found] = serial % size
                found += 1
    return oldest, found


@njit(cache=True)
def still_ready(state: Array, oldest: int, end: int, serials: Array, values: Array) -> tuple[Array, Array, float]:
    """Returns the rows and values of the steps that can be sampled and have a finite value, and the highest value."""
    rows, kept, states = serials % len(state), np.empty(len(serials)), np.empty(len(serials), np.uint8)
    for i in range(len(rows)):  # in a separate loop, so that its cache misses overlap
        states[i] = state[rows[i]]
    found, highest = 0, 0.0
    for i in range(len(rows)):
        if np.isfinite(values[i]):
            highest = max(highest, values[i])
            rows[found], kept[found] = rows[i], values[i]
            found += oldest <= serials[i] < end and states[i] == READY
    return rows[:found], kept[:found], highest


@njit(cache=True)
def trace(previous: Array, following: Array, rows: Array, stack: int, horizon: int) -> Array:
    """[steps, stack + horizon]: the `stack` rows before each step, the step, and those after it; NO_ROW where none."""
    path = np.empty((len(rows), stack + horizon), np.int64)
    path[:, stack] = rows
    for column in range(stack - 1, -1, -1):
        _follow(previous, path[:, column + 1], path[:, column])
    for column in range(stack + 1, stack + horizon):
        _follow(following, path[:, column - 1], path[:, column])
    return path


@njit(cache=True)
def _follow(link: Array, rows: Array, linked_rows: Array) -> None:
    """Follows one link from each row. There are two loops, so that the first one's cache misses overlap."""
    for i in range(len(rows)):
        linked_rows[i] = link[rows[i]]
    for i in range(len(rows)):
        linked_rows[i] = NO_ROW if rows[i] == NO_ROW or linked_rows[i] < 0 else linked_rows[i] % len(link)
