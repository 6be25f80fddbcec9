"""A goal env's `compute_reward` and `compute_terminated`, as gymnasium-robotics defines them, for batches of goals."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from volery.actors.env_factory import EnvFactory
from volery.actors.wrappers import wrapper_chain
from volery.common.errors import UserError, summarize_error
from volery.common.spec import Array, ArraySpec, as_array

_MIN_MISMATCHES, _MAX_MISMATCHED_SHARE = 20, 1e-3  # rounding may move a stored goal across a threshold
_MIN_TERMINAL_SUCCESSES = 5  # fewer may have coincided with a fall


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
        except NotImplementedError:  # which is what gymnasium-robotics' base class does
            raise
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
    """A `volery.replay_server.hindsight.Goals`.

    It makes one environment and closes it at once, so that the learner holds no robot or simulator.
    """

    def __init__(self, factory: EnvFactory) -> None:
        self._id, self._env = factory.id, replace(factory, for_evaluation=False).make(1)
        self._env.close()
        self._checked, self._mismatches = 0, Counter[str]()
        self._terminal_successes: set[bytes] | None = set()
        self._terminated = self._function("compute_terminated")
        if (reward := self._function("compute_reward")) is None:
            raise UserError(
                f"algo.her needs compute_reward(achieved_goal, desired_goal, info), which {self._id} lacks."
            )
        self.rewards = reward

    def terminations(self, achieved: Array, desired: Array) -> Array:
        try:
            if self._terminated:
                return self._terminated(achieved, desired).astype(bool)
        except NotImplementedError:
            self._terminated = None
        return np.zeros(len(achieved), bool)

    def verify(self, achieved: Array, desired: Array, rewards: Array, terminated: Array, reward_limit: float) -> None:
        computed, ends = self.rewards(achieved, desired), self.terminations(achieved, desired)
        if terminated.any() and not self._terminated:
            raise UserError(
                f"episodes of {self._id} terminate, so algo.her must know whether they would with another goal.\n"
                "Add compute_terminated(achieved_goal, desired_goal, info). Return False if the goal never ends one."
            )
        self._checked += len(rewards)
        clipped = computed.clip(-reward_limit, reward_limit)
        if self._is_frequent("rewards", differs := abs(clipped - rewards) > 1e-3 * abs(rewards).max()):
            raise UserError(
                f"a step earned {rewards[differs][0]:g}, but compute_reward of {self._id} gives "
                f"{computed[differs][0]:g} for its goals.\nalgo.her needs the whole reward to come from "
                "compute_reward, in any --demos too. No wrapper, action cost or callback may change it."
            )
        if self._is_frequent("ends", ends & ~terminated) or self._ends_on_success(
            achieved, computed, terminated & ~ends
        ):
            raise UserError(
                f"compute_terminated of {self._id} does not say when a goal ends its episodes.\n"
                "algo.her needs it to agree with the steps, so a wrapper that changes termination must define it too."
            )

    def _is_frequent(self, kind: str, differs: Array) -> bool:
        self._mismatches[kind] += (count := int(differs.sum()))
        return count > 0 and self._mismatches[kind] >= max(_MIN_MISMATCHES, _MAX_MISMATCHED_SHARE * self._checked)

    def _ends_on_success(self, achieved: Array, rewards: Array, is_unexplained_end: Array) -> bool:
        """Whether several steps have met their goal, and each ended its episode though compute_terminated did not."""
        if self._terminal_successes is None:
            return False
        is_success = rewards == self.rewards(achieved, achieved)
        if (is_success & ~is_unexplained_end).any():
            self._terminal_successes = None
            return False
        self._terminal_successes.update(goal.tobytes() for goal in achieved[is_success])
        return len(self._terminal_successes) >= _MIN_TERMINAL_SUCCESSES

    def try_out(self, goal: ArraySpec) -> None:
        """Raises UserError if its functions cannot be called with goals alone."""
        goals = goal.draw(1, np.random.default_rng(0)) if goal.discrete else np.ones_like(goal.zeros(1))
        self.rewards(goals, goals)
        self.terminations(goals, goals)

    def _function(self, name: str) -> _GoalFunction | None:
        """The outermost one, as a wrapper may be what makes it a goal env."""
        found = (getattr(layer, name, None) for layer in wrapper_chain(self._env))
        return next((_GoalFunction(each, f"{self._id}: {name}") for each in found if callable(each)), None)
