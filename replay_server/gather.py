"""Turning sampled rows into training samples: stacks, n-step sums and sequences."""

import numpy as np
from numba import njit

from volery.common.replay import STEP_NUMBER, STREAM
from volery.common.spec import Array, Columns
from volery.replay_server import episode_links
from volery.replay_server.hindsight import relabel
from volery.replay_server.ring import RingBuffer

_END_FLAGS = ("terminated", "truncated")


def gather(ring: RingBuffer, rows: Array) -> Columns:
    """The windows of the steps in `rows`, [B].

    obs*, next_obs*   [B, (stack,) ...]  what the step acted on, and what was seen m steps later
    reward, discount  [B]                the discounted sum of m rewards; discount ** m, or 0 after a terminal
    action, version   [B, ...]           of the step itself, like any other stored column
    sequence_obs*     [B, stack + L, ...] each frame once: the stack at step k is frames k to k + stack - 1
    sequence_NAME     [B, L, ...]        every other stored column, step by step
    sequence_mask     [B, L]             false past the episode's end, where the rest is zero

    m is n_step, or less where the episode ends sooner.
    """
    window, observations, stored = ring.layout.window, ring.layout.spec.observation, ring.columns
    stack, n_step, length = window.stack, window.n_step, window.sequence
    path = episode_links.trace(ring.links.previous, ring.links.following, rows, stack, window.horizon)

    limit = 1.0 if window.clip_rewards else np.inf
    rewards = stored["reward"].take(path[:, stack : stack + n_step], 0)
    if window.reward is not None:
        rewards.fill(window.reward)
    before, (after, reward, discount) = path[:, :stack], _n_step_returns(path, rewards, stack, window.discount, limit)
    discount[stored["terminated"].take(after[:, -1], 0)] = 0
    samples = {"reward": reward, "discount": discount}
    for name, column in stored.items():
        if name in observations:
            samples[name] = column.take(before if stack > 1 else before[:, 0], axis=0)
            samples[f"next_{name}"] = column.take(after if stack > 1 else after[:, 0], axis=0)
        elif name not in (*_END_FLAGS, "reward"):
            samples[name] = column.take(rows, axis=0)
        if length:
            start = 0 if name in observations else stack
            samples[f"sequence_{name}"] = column.take(path[:, start : stack + length], axis=0)
    if length:
        samples["sequence_reward"].clip(-limit, limit, out=samples["sequence_reward"])
        samples["sequence_mask"] = path[:, stack : stack + length] != episode_links.NO_ROW
        if window.reward is not None:
            samples["sequence_reward"][samples["sequence_mask"]] = window.reward
    return samples


def gather_with_keys(ring: RingBuffer, rows: Array, rng: np.random.Generator) -> Columns:
    """Adds each step's priority, the key by which that is updated, and any new goals."""
    samples = gather(ring, rows)
    if hindsight := ring.layout.window.hindsight:
        relabel(ring, rows, samples, hindsight, rng)
    return samples | {"key": ring.serials(rows), "priority": ring.tree.leaves[rows].astype(np.float32)}


def list_steps(ring: RingBuffer, start: int, stop: int) -> Columns:
    """What a queue chooses by, for the steps with serials from `start` up to `stop`."""
    rows = ring.ready_among(np.arange(max(start, ring.oldest), stop))
    listed = {name: ring.columns[name].take(rows, 0) for name in ("version", STREAM, STEP_NUMBER)}
    return listed | {"key": ring.serials(rows)}


@njit(cache=True)
def _n_step_returns(
    path: Array, rewards: Array, stack: int, discount: float, limit: float
) -> tuple[Array, Array, Array]:
    """For each path: the rows of the stack that its m steps lead to, their discounted sum, and discount ** m."""
    after = np.empty((len(path), stack), np.int64)
    sums, discounts = np.empty(len(path), np.float32), np.empty(len(path), np.float32)
    for i in range(len(path)):
        taken, total, factor = 0, 0.0, 1.0
        while taken < rewards.shape[1] and path[i, stack + taken] != episode_links.NO_ROW:
            total += factor * min(max(rewards[i, taken], -limit), limit)
            taken, factor = taken + 1, factor * discount
        sums[i], discounts[i] = total, factor
        for frame in range(stack):
            after[i, frame] = path[i, taken + frame]
    return after, sums, discounts
