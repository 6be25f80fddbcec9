"""A goal env's `compute_reward` and `compute_terminated`, as gymnasium-robotics defines them, for batches of goals."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from volery.actors.env_factory import EnvFactory
from volery.actors.wrappers import wrapper_chain
from volery.common.errors import UserError, summarize_error
from volery.common.spec import Array, as_array

_MIN_MISMATCHES, _MAX_MISMATCHED_SHARE = 20, 1e-3  # rounding may move a stored goal across a threshold


class _GoalFunction:
    """Calls the function on whole batches if the first showed that it gives each row's own result, or else by row."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._takes_batches: bool | None = None

    def __call__(self, achieved: Array, desired: Array) -> Array:
        if self._takes_batches and len(achieved) and (values := self._on_batch(achieved, desired)) is not None:
            return values
        try:
            values = np.array(
                [as_array(self._function(*pair, {})).item() for pair in zip(achieved, desired, strict=True)]
            )
        except Exception as error:
            raise UserError(
                f"{self._name}(achieved_goal, desired_goal, {{}}) fails: {summarize_error(error)}\n"
                "algo.her needs one number from the two goals alone, as a step's info describes its old goal."
            ) from error
        values = values.astype(float)
        if not np.isfinite(values).all():
            raise UserError(f"{self._name} returned a NaN or an infinity for a relabelled goal.")
        if self._takes_batches is None and len(set(values.tolist())) > 1:  # equal values would prove nothing
            together = self._on_batch(achieved, desired)
            self._takes_batches = together is not None and np.allclose(together, values, rtol=1e-6, atol=0)
        return values

    def _on_batch(self, achieved: Array, desired: Array) -> Array | None:
        with contextlib.suppress(Exception):  # a call for each row reports it
            values = as_array(self._function(achieved, desired, np.array([{}] * len(achieved)))).astype(float)
            if values.shape == (len(achieved),) and np.isfinite(values).all():
                return values
        return None


class GoalEnv:
    """A `volery.replay_server.hindsight.Goals`. It makes one environment, which is never reset or stepped."""

    def __init__(self, factory: EnvFactory) -> None:
        self._id, self._env = factory.id, replace(factory, for_evaluation=False).make(1)
        self._checked = self._mismatched = 0
        self._terminated = self._function("compute_terminated")
        if (reward := self._function("compute_reward")) is None:
            self.close()
            raise UserError(
                f"algo.her needs compute_reward(achieved_goal, desired_goal, info), which {self._id} lacks."
            )
        self.rewards = reward

    def terminations(self, achieved: Array, desired: Array) -> Array:
        return self._terminated(achieved, desired) != 0 if self._terminated else np.zeros(len(achieved), bool)

    def verify(self, rewards: Array, stored_rewards: Array, has_terminals: bool) -> None:
        if has_terminals and not self._terminated:
            raise UserError(
                f"episodes of {self._id} terminate, so algo.her must know whether they would with another goal.\n"
                "Add compute_terminated(achieved_goal, desired_goal, info). Return False if the goal never ends one."
            )
        differs = ~np.isclose(rewards, stored_rewards, rtol=1e-3, atol=1e-3 * abs(stored_rewards).max())
        self._checked, self._mismatched = self._checked + len(differs), self._mismatched + int(differs.sum())
        if differs.any() and self._mismatched >= max(_MIN_MISMATCHES, _MAX_MISMATCHED_SHARE * self._checked):
            raise UserError(
                f"a step earned {stored_rewards[differs][0]:g}, but compute_reward of {self._id} gives "
                f"{rewards[differs][0]:g} for its goals.\nalgo.her needs the whole reward to come from compute_reward. "
                "No wrapper, action cost or callback may change it."
            )

    def close(self) -> None:
        self._env.close()

    def _function(self, name: str) -> _GoalFunction | None:
        """The outermost one, as a wrapper may be what makes it a goal env."""
        found = (getattr(layer, name, None) for layer in wrapper_chain(self._env))
        return next((_GoalFunction(each, f"{self._id}: {name}") for each in found if callable(each)), None)
