"""Finding what is wrong with an environment, by stepping it with random actions."""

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

_MIN_SECONDS, _MAX_SECONDS, _MAX_STEPS, _MIN_EPISODES, _REPEATED_STEPS = 2.0, 10.0, 20_000, 3, 8
_MAX_INVALID_STEPS = 3  # to report: their messages may all differ, as they quote the value
_INVALID_STEP_FIX = (
    "Find where it arises. A run drops such a step and ends its episode, and fails if that keeps happening."
)
FAILED = "failed"
"""The key in `RandomRollout.findings` of an error that ended the rollout."""
_IGNORED_ADVICE = re.compile(
    "infinity|symmetric and normalized|different from the unwrapped|not having a spec|already returned terminated"
)
"""Advice of Gymnasium's checker that Volery makes unnecessary.

It is matched by its text, as the checker gives nothing else: its advice is all UserWarning, with no code or field.
"""


@dataclass(frozen=True)
class Finding:
    """A problem or a warning about an environment, and how to fix it."""

    message: str
    fix: str = ""
    is_problem: bool = True
    """False for a warning, about something that may be intended."""

    @classmethod
    def from_message(cls, error_message: str) -> Self:
        """From the message of a UserError, whose first line is the cause and whose other lines are the fix."""
        cause, _, fix = error_message.partition("\n")
        return cls(cause, fix)


@dataclass
class RandomRollout:
    """What was seen while stepping an environment with random actions."""

    steps: int = 0
    seconds: float = 0.0
    lengths: list[int] = field(default_factory=list)
    rewards: tuple[float, float] = (np.inf, -np.inf)
    info: dict[str, bool] = field(default_factory=dict)
    """Each key of a step's info, and whether it has held a single number."""
    findings: dict[str, Finding] = field(default_factory=dict)
    """The first finding of each kind."""


class _Inspected:
    """A wrapper that inspects the environment's raw results, before they are converted."""

    env: Any
    rollout: RandomRollout
    volery_spec: Spec

    def reset(self, **arguments: Any) -> Any:
        return self._inspect(self.env.reset(**arguments), 2)

    def step(self, action: Any) -> Any:
        started = time.perf_counter()
        result = self.env.step(action)
        self.rollout.seconds += time.perf_counter() - started
        if isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict):
            self._note_keys(result[4])
        return self._inspect(result, 5)

    def _note_keys(self, info: dict[Any, Any]) -> None:
        is_vector = isinstance(self.env, VectorEnv)
        for key, value in info.items():
            if is_vector and key == "final_info" and isinstance(value, dict):
                self._note_keys(value)
            elif not (is_vector and (str(key).startswith("_") or key == "final_obs")) and not self.rollout.info.get(
                key
            ):
                first = value[0] if is_vector and hasattr(value, "__array__") and np.ndim(value) else value
                self.rollout.info[str(key)] = as_number(first) is not None

    def _inspect(self, result: Any, size: int) -> Any:
        if (
            isinstance(result, tuple) and len(result) == size
        ):  # anything else is the old API, which `BatchedEnvs` reports
            if (
                isinstance(result[-1], dict)
                and MASK_KEY in result[-1]
                and MASK_COLUMN not in self.volery_spec.observation
            ):
                message, fix = f"its info has an {MASK_KEY}, which is not used.", "Add --action-mask info."
                self.rollout.findings.setdefault(MASK_KEY, Finding(message, fix, is_problem=False))
            for path, space in leaf_spaces(single_spaces(self.env)[0]):
                name = column_name("obs", path)
                images = self.volery_spec.images
                is_depth = name in images and images[name].kind == "depth"  # depth is clipped to its bounds
                if (
                    isinstance(space, gym.spaces.Box)
                    and not is_depth
                    and (finding := _space_violation(name, space, result[0], path))
                ):
                    self.rollout.findings.setdefault(f"{name} {finding.is_problem}", finding)
        return result


class _InspectedEnv(_Inspected, gym.Wrapper[Any, Any, Any, Any]):
    pass


class _InspectedVectorEnv(_Inspected, gym.vector.VectorWrapper):
    pass


def _space_violation(name: str, space: gym.spaces.Box, observation: Any, path: tuple[str | int, ...]) -> Finding | None:
    try:
        raw = as_array(get_leaf(observation, path))
        value = raw.astype(space.dtype) if raw.dtype.kind == space.dtype.kind == "f" else raw  # as its bounds were
        beyond = (value < space.low) | (value > space.high)
    except (LookupError, TypeError, ValueError):  # `BatchedEnvs` reports that too
        return None
    if beyond.any():
        at = tuple(np.argwhere(beyond)[0].tolist())
        low, high = (np.broadcast_to(bound, beyond.shape)[at] for bound in (space.low, space.high))
        seen = np.broadcast_to(value, beyond.shape)[at]
        message = f"{name} is outside its space: {seen:g} at {list(at)}, where the bounds are {low:g} to {high:g}."
        return Finding(message, "Widen the bounds of observation_space, or clip the observation.")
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
    """A generator that differs from any that an environment's seed gives, or actions would mirror its own draws."""
    return seeded_rng(0, "check")


def random_rollout(
    env: Env | AnyVectorEnv, spec: Spec, time_limit: int | None, reward_keys: Collection[str] = ()
) -> RandomRollout:
    inspected = _InspectedVectorEnv(env) if isinstance(env, VectorEnv) else _InspectedEnv(env)
    rollout = inspected.rollout = RandomRollout()
    inspected.volery_spec = spec
    envs, rng, started = as_envs(inspected, spec, InfoReader(rewards=reward_keys)), action_stream(), time.monotonic()
    lengths, reported = np.zeros(envs.count, int), set[str]()
    try:
        result = envs.reset(list(range(envs.count)))
        while True:
            for problem in result.problems.values():
                if problem not in reported and len(reported) < _MAX_INVALID_STEPS:
                    reported.add(problem)
                    rollout.findings[problem] = Finding(f"at step {rollout.steps:,}, {problem}.", _INVALID_STEP_FIX)
            time_budget = _MIN_SECONDS if len(rollout.lengths) >= _MIN_EPISODES else _MAX_SECONDS
            if rollout.steps >= _MAX_STEPS or time.monotonic() - started > time_budget:
                break
            result = envs.step(random_actions(spec.action, result.obs, rng))
            rollout.steps, lengths = rollout.steps + envs.count, lengths + result.stepped
            rewards = [*rollout.rewards[: 2 * (rollout.rewards[0] < np.inf)], *result.reward[result.stepped]]
            rollout.rewards = min(rewards, default=np.inf), max(rewards, default=-np.inf)
            ended = result.stepped & (result.terminated | result.truncated)
            rollout.lengths += lengths[ended].tolist()
            lengths[ended | ~result.stepped] = 0
    except UserError as error:
        rollout.findings[FAILED] = Finding.from_message(str(error))
    except Exception as error:  # noqa: BLE001 (the user's code may raise anything)
        rollout.findings[FAILED] = Finding(
            f"after {rollout.steps:,} steps it raised {summarize_error(error)}.", "Fix that line."
        )
    if not (rollout.lengths or time_limit or rollout.findings):
        fix = (
            "Unless it ends later by itself, give it a time limit, or no return is ever reported:\n"
            """--wrappers '{"name": "gymnasium.wrappers:TimeLimit", "max_episode_steps": 1000}'"""
        )
        rollout.findings["endless"] = Finding(
            f"no episode ended in {rollout.steps:,} steps, and there is no time limit.", fix, False
        )
    return rollout


def info_findings(rollout: RandomRollout, env_factory: EnvFactory) -> Iterator[Finding]:
    """Random actions may not reach the step that has a key, so a missing one need not be a mistake."""
    for key in (*env_factory.info_keys, SUCCESS_KEY) if rollout.steps else ():
        if key in rollout.info and not rollout.info[key]:
            yield Finding(f"info[{key!r}] is never a single finite number.", "Give one number, or a bool.")
        elif key not in rollout.info and key != SUCCESS_KEY:
            message = f"the settings name {key}, but no info had it in {rollout.steps:,} steps."
            similar = did_you_mean(key, rollout.info)
            fix = f"Correct the name, or give it in every step.{similar}"
            yield Finding(message, fix, is_problem=key in env_factory.reward_keys or bool(similar))


def seed_findings(env: Env | AnyVectorEnv, spec: Spec) -> Iterator[Finding]:
    """Checks that the same seed gives the same episode, and that other seeds give other ones."""
    envs = as_envs(env, spec)

    def episode_start(seed: int) -> list[Any]:
        rng, results = action_stream(), [envs.reset(list(range(seed, seed + envs.count)))]
        while len(results) <= _REPEATED_STEPS and not (results[-1].terminated | results[-1].truncated).any():
            results.append(envs.step(random_actions(spec.action, results[-1].obs, rng)))
        return copy.deepcopy(
            [(result.final_obs if result.stepped.any() else result.obs, result.reward) for result in results]
        )

    try:
        first, others, again = (
            episode_start(1),
            [episode_start(seed) for seed in range(2, 7)],
            [episode_start(1) for _ in range(2)],
        )
    except Exception as error:  # noqa: BLE001 (the user's code may raise anything)
        yield Finding(
            f"when it was given a seed again it raised {summarize_error(error)}.",
            "Every evaluation resets it with a seed, so that must work.",
        )
        return
    fix = "Call super().reset(seed=seed) in reset(), and draw every random number from self.np_random."
    if not all(data_equivalence(first, each) for each in again):
        yield Finding("the seed is ignored: the same seed and actions gave different episodes.", fix, is_problem=False)
    elif all(data_equivalence(first, other, exact=True) for other in others):
        yield Finding(
            "the seed is ignored, or nothing is random: six seeds gave the same start.", fix, is_problem=False
        )


def gymnasium_findings(env: Env) -> Iterator[Finding]:
    """Runs Gymnasium's own checker, which stops at its first error."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            check_env(env, skip_render_check=True, skip_close_check=True)
        except Exception as error:  # noqa: BLE001 (it asserts, and passes on what the environment raises)
            warnings.warn(str(error) or summarize_error(error), stacklevel=1)
    texts = (re.sub(r"\x1b\[\d+m|WARN: ", "", str(each.message)) for each in caught if each.category is UserWarning)
    for text in dict.fromkeys(texts):
        if not _IGNORED_ADVICE.search(text):
            yield Finding(f"Gymnasium's checker says: {text[:300]}", is_problem=False)
