"""What can be wrong with an environment, found by playing it with random actions."""

import copy
import re
import time
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import VectorEnv

from volery.actors.env_factory import AnyVectorEnv, Env, EnvFactory, single_spaces
from volery.actors.envs import as_envs
from volery.actors.info import InfoReader, as_number
from volery.actors.spaces import column_name, leaf_spaces
from volery.common.errors import UserError, did_you_mean, summarize_error
from volery.common.metrics import SUCCESS_KEY
from volery.common.roles import seeded_rng
from volery.common.spec import MASK_COLUMN, MASK_KEY, Spec, as_array, get_leaf, random_actions

_LEAST_SECONDS, _MOST_SECONDS, _MOST_STEPS, _EPISODES, _REPEATED_STEPS = 2.0, 10.0, 20_000, 3, 8
_BESIDE_THE_POINT = re.compile(
    "infinity|symmetric and normalized|different from the unwrapped|not having a spec|already returned terminated"
)
"""Advice of Gymnasium's checker that Volery makes unnecessary."""


@dataclass(frozen=True)
class Finding:
    what: str
    fix: str = ""
    is_problem: bool = True
    """Otherwise a warning: it may be meant."""

    @classmethod
    def of(cls, message: str) -> Self:
        """A UserError's, whose first line is the cause."""
        what, _, fix = message.partition("\n")
        return cls(what, fix)


@dataclass
class RandomRollout:
    steps: int = 0
    seconds: float = 0.0
    lengths: list[int] = field(default_factory=list)
    rewards: tuple[float, float] = (np.inf, -np.inf)
    info: dict[str, bool] = field(default_factory=dict)
    """Each key of a step's info, and whether it has held a single number."""
    findings: dict[str, Finding] = field(default_factory=dict)
    """The first of each kind."""


class _Watched:
    """Sees the raw results, before they are converted."""

    env: Any
    played: RandomRollout
    spec_of_env: Spec

    def reset(self, **arguments: Any) -> Any:
        return self._look(self.env.reset(**arguments), 2)

    def step(self, action: Any) -> Any:
        started = time.perf_counter()
        result = self.env.step(action)
        self.played.seconds += time.perf_counter() - started
        if isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict):
            self._note_keys(result[4])
        return self._look(result, 5)

    def _note_keys(self, info: dict[Any, Any]) -> None:
        is_vector = isinstance(self.env, VectorEnv)
        for key, value in info.items():
            if is_vector and key == "final_info" and isinstance(value, dict):
                self._note_keys(value)
            elif not (is_vector and (str(key).startswith("_") or key == "final_obs")) and not self.played.info.get(key):
                first = value[0] if is_vector and hasattr(value, "__array__") and np.ndim(value) else value
                self.played.info[str(key)] = as_number(first) is not None

    def _look(self, result: Any, size: int) -> Any:
        if isinstance(result, tuple) and len(result) == size:  # anything else is the old API, which `Envs` reports
            if (
                isinstance(result[-1], dict)
                and MASK_KEY in result[-1]
                and MASK_COLUMN not in self.spec_of_env.observation
            ):
                what, fix = f"its info has an {MASK_KEY}, which is not used.", "Add --action-mask info."
                self.played.findings.setdefault(MASK_KEY, Finding(what, fix, is_problem=False))
            for path, space in leaf_spaces(single_spaces(self.env)[0]):
                name = column_name("obs", path)
                is_depth = (
                    name in (images := self.spec_of_env.images) and images[name].kind == "depth"
                )  # which is clipped
                if (
                    isinstance(space, gym.spaces.Box)
                    and not is_depth
                    and (finding := _outside(name, space, result[0], path))
                ):
                    self.played.findings.setdefault(f"{name} {finding.is_problem}", finding)
        return result


class _WatchedEnv(_Watched, gym.Wrapper[Any, Any, Any, Any]):
    pass


class _WatchedVectorEnv(_Watched, gym.vector.VectorWrapper):
    pass


def _outside(name: str, space: gym.spaces.Box, observation: Any, path: tuple[str | int, ...]) -> Finding | None:
    try:
        raw = as_array(get_leaf(observation, path))
        value = raw.astype(space.dtype) if raw.dtype.kind == space.dtype.kind == "f" else raw  # as its bounds were
        beyond = (value < space.low) | (value > space.high)
    except (LookupError, TypeError, ValueError):  # `Envs` reports that too
        return None
    if beyond.any():
        at = tuple(np.argwhere(beyond)[0].tolist())
        low, high = (np.broadcast_to(bound, beyond.shape)[at] for bound in (space.low, space.high))
        seen = np.broadcast_to(value, beyond.shape)[at]
        what = f"{name} is outside its space: {seen:g} at {list(at)}, where the bounds are {low:g} to {high:g}."
        return Finding(what, "Widen the bounds of observation_space, or clip the observation.")
    if raw.dtype != space.dtype and isinstance(get_leaf(observation, path), np.ndarray):
        fix = f"Return it with .astype(np.{space.dtype}). An ONNX export takes only the space's dtype."
        fix = "Bring it into the space's range, and then cast it." if space.dtype.kind != "f" else fix
        return Finding(
            f"{name} is {raw.dtype}, but its space says {space.dtype}.",
            fix,
            space.dtype.kind != "f" and raw.dtype.kind == "f",
        )
    return None


def action_stream() -> np.random.Generator:
    """Not one that an environment's seed gives, or the actions would follow its own draws."""
    return seeded_rng(0, "check")


def play(
    env: Env | AnyVectorEnv, spec: Spec, time_limit: int | None, reward_keys: Collection[str] = ()
) -> RandomRollout:
    watched = _WatchedVectorEnv(env) if isinstance(env, VectorEnv) else _WatchedEnv(env)
    played = watched.played = RandomRollout()
    watched.spec_of_env = spec
    envs, rng, started = as_envs(watched, spec, InfoReader(rewards=reward_keys)), action_stream(), time.monotonic()
    lengths = np.zeros(envs.count, int)
    try:
        result = envs.reset(list(range(envs.count)))
        while True:
            for problem in result.problems.values():
                fix = (
                    "Find where it arises. A run drops such a step and cuts its episode, and fails if that is constant."
                )
                played.findings.setdefault(problem.split()[0], Finding(f"at step {played.steps:,}, {problem}.", fix))
            enough = _LEAST_SECONDS if len(played.lengths) >= _EPISODES else _MOST_SECONDS
            if played.steps >= _MOST_STEPS or time.monotonic() - started > enough:
                break
            result = envs.step(random_actions(spec.action, result.obs, rng))
            played.steps, lengths = played.steps + envs.count, lengths + result.stepped
            rewards = [*played.rewards[: 2 * (played.rewards[0] < np.inf)], *result.reward[result.stepped]]
            played.rewards = min(rewards, default=np.inf), max(rewards, default=-np.inf)
            ended = result.stepped & (result.terminated | result.truncated)
            played.lengths += lengths[ended].tolist()
            lengths[ended | ~result.stepped] = 0
    except UserError as error:
        played.findings["failed"] = Finding.of(str(error))
    except Exception as error:  # noqa: BLE001 (it is the user's)
        played.findings["failed"] = Finding(
            f"after {played.steps:,} steps it raised {summarize_error(error)}.", "Mend that line."
        )
    if not (played.lengths or time_limit or played.findings):
        fix = (
            "Unless it ends later by itself, give it a time limit, or no return is ever reported:\n"
            """--wrappers '{"name": "gymnasium.wrappers:TimeLimit", "max_episode_steps": 1000}'"""
        )
        played.findings["endless"] = Finding(
            f"no episode ended in {played.steps:,} steps, and there is no time limit.", fix, False
        )
    return played


def info_findings(played: RandomRollout, source: EnvFactory) -> Iterator[Finding]:
    """Random actions may not reach the step that has a key, so a missing one need not be a mistake."""
    for key in (*source.info_keys, SUCCESS_KEY) if played.steps else ():
        if key in played.info and not played.info[key]:
            yield Finding(f"info[{key!r}] is never a single finite number.", "Give one number, or a bool.")
        elif key not in played.info and key != SUCCESS_KEY:
            what = f"the settings name {key}, but no info had it in {played.steps:,} steps."
            similar = did_you_mean(key, played.info)
            fix = f"Correct the name, or give it in every step.{similar}"
            yield Finding(what, fix, is_problem=key in source.reward_keys or bool(similar))


def seeding(env: Env | AnyVectorEnv, spec: Spec) -> Iterator[Finding]:
    envs = as_envs(env, spec)

    def opening(seed: int) -> list[Any]:
        rng, results = action_stream(), [envs.reset(list(range(seed, seed + envs.count)))]
        while len(results) <= _REPEATED_STEPS and not (results[-1].terminated | results[-1].truncated).any():
            results.append(envs.step(random_actions(spec.action, results[-1].obs, rng)))
        return copy.deepcopy(
            [(result.final_obs if result.stepped.any() else result.obs, result.reward) for result in results]
        )

    try:
        first, others, again = opening(1), [opening(seed) for seed in range(2, 7)], [opening(1) for _ in range(2)]
    except Exception as error:  # noqa: BLE001 (it is the user's)
        yield Finding(
            f"when it was given a seed again it raised {summarize_error(error)}.", "Every evaluation does that."
        )
        return
    fix = "Call super().reset(seed=seed) in reset(), and draw every random number from self.np_random."
    if not all(data_equivalence(first, each) for each in again):
        yield Finding("the seed is ignored: the same seed and actions gave different episodes.", fix, is_problem=False)
    elif all(data_equivalence(first, other, exact=True) for other in others):
        yield Finding(
            "the seed is ignored, or nothing is random: six seeds gave the same start.", fix, is_problem=False
        )


def by_gymnasium(env: Env) -> Iterator[Finding]:
    """Its checker stops at the first error."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            check_env(env, skip_render_check=True, skip_close_check=True)
        except Exception as error:  # noqa: BLE001 (it asserts, and passes on what the environment raises)
            warnings.warn(str(error) or summarize_error(error), stacklevel=1)
    texts = (re.sub(r"\x1b\[\d+m|WARN: ", "", str(each.message)) for each in caught if each.category is UserWarning)
    for text in dict.fromkeys(texts):
        if not _BESIDE_THE_POINT.search(text):
            yield Finding(f"Gymnasium's checker says: {text[:300]}", is_problem=False)
