"""Turning sampled rows into training samples: stacks, n-step sums and sequences."""

import numpy as np

from volery.common.spec import Array, Columns
from volery.replay_server import links
from volery.replay_server.ring import Ring

_END_FLAGS = ("terminated", "truncated")


def gather(ring: Ring, rows: Array) -> Columns:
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
    path = links.trace(ring.links, rows, stack, window.horizon)

    steps = path[:, stack : stack + n_step]
    taken = np.count_nonzero(steps != links.NO_ROW, axis=1)
    before = path[:, :stack]
    after = np.take_along_axis(path, taken[:, None] + np.arange(stack), axis=1)
    powers = window.discount ** np.arange(n_step + 1)
    limit = 1.0 if window.clip_rewards else np.inf
    samples = {
        "reward": (stored["reward"][steps].clip(-limit, limit) * powers[:-1]).sum(axis=1).astype(np.float32),
        "discount": (powers[taken] * ~stored["terminated"][after[:, -1]]).astype(np.float32),
    }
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
        samples["sequence_mask"] = path[:, stack : stack + length] != links.NO_ROW
    return samples
