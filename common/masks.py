"""Which discrete actions are allowed, as a part of the observation."""

import numpy as np

from volery.common.spec import Array, Columns, Field

KEY = "action_mask"
COLUMN = f"obs/{KEY}"
"""For each part of the action in turn, a flag for each of its choices."""


def random_actions(action: Field, obs: Columns, rng: np.random.Generator) -> Array:
    """One for each observation, uniformly among those that are allowed."""
    count = len(next(iter(obs.values())))
    if not action.discrete or COLUMN not in obs:
        return action.draw(count, rng)
    allowed = obs[COLUMN].reshape(count, sum(action.choices)) != 0
    parts = np.split(allowed + rng.random(allowed.shape), np.cumsum(action.choices)[:-1], axis=1)
    chosen: Array = np.stack([part.argmax(axis=1) for part in parts], axis=1) + np.array(action.low)
    return chosen.astype(action.dtype).reshape(count, *action.shape)


def empty_parts(masks: Array, action: Field) -> Array:
    """[steps, choices]: true throughout each part of the action for which the step's mask allows nothing."""
    starts = np.cumsum(action.choices) - action.choices
    has_choice = np.logical_or.reduceat(masks.reshape(len(masks), -1) != 0, starts, axis=1)
    return np.repeat(~has_choice, action.choices, axis=1)


def allows(masks: Array, action: Field, actions: Array) -> Array:
    """For each step, whether its mask allows every part of its action."""
    offsets = np.cumsum(action.choices) - action.choices - np.array(action.low, int)
    chosen = actions.reshape(len(actions), action.size).astype(int) + offsets
    return np.asarray(np.take_along_axis(masks.reshape(len(masks), -1), chosen, axis=1).all(axis=1))
