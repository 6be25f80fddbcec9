"""Several environments behind one interface, whatever their autoreset mode, with bad numbers kept out.

Single environments are stepped by `EnvList`. A factory's own vector env goes through `VectorAdapter`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from volery.actors import info as infos
from volery.actors.source import AnyVectorEnv, Env, EnvSource
from volery.common.errors import UserError
from volery.common.messages import SUCCESS_KEY
from volery.common.spec import Array, Columns, Spec

_LARGEST_REWARD = float(np.finfo(np.float32).max)
_OLD_API = (
    "the environment has the old Gym API.\n"
    "It needs reset(self, *, seed=None, options=None), which returns (observation, info), and a step() that returns\n"
    "(observation, reward, terminated, truncated, info)."
)


class BadNumber(Exception):
    pass


@dataclass
class Outcome:
    """What one call did to each environment. Arrays are [envs, ...]."""

    stepped: Array
    """False where the call was spent on a reset, or the result was bad. The next four mean nothing there."""
    reward: Array
    terminated: Array
    truncated: Array
    reached: Columns
    """The observation that the action led to: at an episode's end, its true last one."""
    began: Array
    """Where a new episode has begun."""
    obs: Columns
    """What to act on next."""
    problems: dict[int, str] = field(default_factory=dict)
    lost_life: Array | bool = False
    """Where `terminated` and `began` are set for learning alone, and the game goes on."""
    info: list[infos.Entry] = field(default_factory=list)


class Envs(Protocol):
    count: int

    def reset(self, seeds: list[int]) -> Outcome: ...

    def step(self, actions: Array) -> Outcome: ...

    def close(self) -> None: ...


def make_envs(source: EnvSource, spec: Spec, count: int, training: bool = False, first_index: int = 0) -> Envs:
    first = source.make(count, training, first_index)
    if isinstance(first, VectorEnv):
        lives_end_episodes = training and source.is_atari and source.atari.life_ends_episode
        return VectorAdapter(first, spec, source.info_keys, lives_end_episodes)
    rest = [source.make(count, index=first_index + number) for number in range(1, count)]
    return EnvList([first, *(env for env in rest if not isinstance(env, VectorEnv))], spec, source.info_keys)


def as_envs(env: Env | AnyVectorEnv, spec: Spec) -> Envs:
    return VectorAdapter(env, spec) if isinstance(env, VectorEnv) else EnvList([env], spec)


def _blank(spec: Spec, count: int) -> Outcome:
    stepped, terminated, truncated, began = (np.zeros(count, bool) for _ in range(4))
    obs = {name: leaf.zeros(count) for name, leaf in spec.observation.items()}
    return Outcome(stepped, np.zeros(count), terminated, truncated, obs, began, obs)


def _checked(spec: Spec, observation: Any, batch: tuple[int, ...] = ()) -> Columns:
    """A copy of the observation, as environments may write the next one into the same array."""
    try:
        leaves = spec.leaves(observation)
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise BadNumber(f"obs does not fit its space ({type(error).__name__}: {error})") from error
    for name, value in leaves.items():
        leaf = spec.observation[name]
        if value.shape != batch + leaf.shape:
            raise BadNumber(f"{name} has the shape {value.shape}, not {batch + leaf.shape}")
        if problem := leaf.problem(value):
            raise BadNumber(f"{name} {problem}")
    return leaves


def _checked_reward(reward: Any) -> float:
    try:
        value = float(reward if isinstance(reward, float) else np.asarray(reward).item())
    except (TypeError, ValueError) as error:
        raise BadNumber(f"reward is not one number, but {reward!r}") from error
    if not math.isfinite(value) or abs(value) > _LARGEST_REWARD:
        raise BadNumber(f"reward is {value}")
    return value


def _checked_rewards(rewards: Any) -> Array:
    is_plain = isinstance(rewards, np.ndarray) and rewards.ndim == 1 and rewards.dtype.kind == "f"
    if is_plain and abs(rewards).max() <= _LARGEST_REWARD:  # which a NaN is not
        return np.array(rewards, float)
    return np.array([_checked_reward(value) for value in rewards])


class EnvList:
    """An environment that gives a bad number is reset, and the others go on undisturbed."""

    def __init__(self, envs: list[Env], spec: Spec, info_keys: Sequence[str] = ()) -> None:
        self._info_keys = tuple({SUCCESS_KEY, *info_keys})
        self.count = len(envs)
        self._envs = envs
        self._spec = spec
        self._unreset: set[int] = set()  # those whose last reset gave a bad observation

    def reset(self, seeds: list[int]) -> Outcome:
        outcome = _blank(self._spec, self.count)
        for index, seed in enumerate(seeds):
            self._reset(index, outcome, seed)
        return outcome

    def step(self, actions: Array) -> Outcome:
        outcome = _blank(self._spec, self.count)
        for index, env in enumerate(self._envs):
            if index in self._unreset:
                continue
            # A copy, so that an environment which changes its action in place does not change what is stored.
            result: tuple[Any, ...] = env.step(actions[index].copy())
            if len(result) == 4:
                raise UserError(_OLD_API)
            observation, reward, terminated, truncated, info = result
            try:
                outcome.reward[index] = _checked_reward(reward)
                for name, value in _checked(self._spec, observation).items():
                    outcome.reached[name][index] = value
            except BadNumber as problem:
                outcome.problems[index] = str(problem)
            else:
                outcome.stepped[index] = True
                outcome.terminated[index], outcome.truncated[index] = terminated, truncated
                outcome.info += infos.of_one(info, self._info_keys, index)
        over = (outcome.terminated | outcome.truncated | ~outcome.stepped).nonzero()[0]
        if len(over):
            outcome.obs = {name: value.copy() for name, value in outcome.reached.items()}
            for index in over.tolist():
                self._reset(index, outcome)
        return outcome

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _reset(self, index: int, outcome: Outcome, seed: int | None = None) -> None:
        try:
            result = self._envs[index].reset(seed=seed)
        except TypeError as error:
            if str(error).endswith(("keyword argument 'seed'", "keyword argument 'options'")):
                raise UserError(_OLD_API) from error
            raise
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UserError(_OLD_API)
        try:
            for name, value in _checked(self._spec, result[0]).items():
                outcome.obs[name][index] = value
        except BadNumber as problem:
            outcome.problems[index] = f"{problem} after a reset"
            self._unreset.add(index)
        else:
            outcome.began[index] = True
            self._unreset.discard(index)


class VectorAdapter:
    """Not every vector env can reset one member alone, so a bad number here resets them all."""

    def __init__(
        self, env: AnyVectorEnv, spec: Spec, info_keys: Sequence[str] = (), lives_end_episodes: bool = False
    ) -> None:
        self._info_keys = tuple({SUCCESS_KEY, *info_keys})
        self.count = env.num_envs
        self._lives_end_episodes = lives_end_episodes
        self._lives = np.zeros(self.count, int)
        self._env = env
        self._spec = spec
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resetting = np.zeros(self.count, bool)
        self._unreset = False

    def reset(self, seeds: list[int]) -> Outcome:
        return self._reset_all(seeds[0])  # member i gets seed + i

    def step(self, actions: Array) -> Outcome:
        if self._unreset:
            return self._reset_all()
        try:
            return self._step(actions.copy())
        except BadNumber as problem:
            outcome = self._reset_all()
            outcome.problems[0] = f"{problem}, somewhere in the vector env"
            return outcome

    def close(self) -> None:
        self._env.close()

    def _step(self, actions: Array) -> Outcome:
        observation, reward, terminated, truncated, info = self._env.step(actions)
        obs = reached = _checked(self._spec, observation, (self.count,))
        rewards = _checked_rewards(reward)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        began = ended = terminated | truncated
        stepped = ~self._resetting
        if self._mode is AutoresetMode.NEXT_STEP:
            began, self._resetting = self._resetting, ended
        elif ended.any() and self._mode is AutoresetMode.SAME_STEP:
            reached = {name: value.copy() for name, value in obs.items()}
            for index in np.flatnonzero(ended):
                for name, value in _checked(self._spec, info["final_obs"][index]).items():
                    reached[name][index] = value
        elif ended.any():
            obs = _checked(self._spec, self._env.reset(options={"reset_mask": ended.copy()})[0], (self.count,))
        lost = self._lost_life(info) & stepped & ~ended
        outcome = Outcome(stepped, rewards, terminated | lost, truncated, reached, began | lost, obs, lost_life=lost)
        if self._mode is AutoresetMode.SAME_STEP:  # where an episode ended, the rest of the info is the reset's
            outcome.info += infos.of_many(info.get("final_info"), self._info_keys, ended)
            stepped = ~ended
        outcome.info += infos.of_many(info, self._info_keys, stepped)
        return outcome

    def _lost_life(self, info: dict[str, Any]) -> Array:
        before = self._lives
        if self._lives_end_episodes:
            self._lives = np.array(info["lives"])
        return self._lives < before

    def _reset_all(self, seed: int | None = None) -> Outcome:
        outcome = _blank(self._spec, self.count)
        self._resetting = np.zeros(self.count, bool)
        try:
            observation, info = self._env.reset(seed=seed)
            self._lost_life(info)
            outcome.obs = _checked(self._spec, observation, (self.count,))
            outcome.began[:] = True
        except BadNumber as problem:
            outcome.problems[0] = f"{problem} after a reset, somewhere in the vector env"
        self._unreset = bool(outcome.problems)
        return outcome
