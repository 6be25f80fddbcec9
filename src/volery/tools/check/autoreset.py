"""Checking that a vector env resets its environments in the autoreset mode that it declares."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from volery.actors.autoreset import declared_mode, how_to_declare
from volery.actors.env_factory import AnyVectorEnv
from volery.actors.step_result import InvalidStep, validate_obs
from volery.common.chunk import select_rows
from volery.common.spec import Array, Columns, Spec, as_array, random_actions
from volery.tools.check.findings import Finding, action_stream

_MAX_SECONDS, _TRIES = 5.0, 4
_FIX = (
    'If an episode\'s last step resets it, put its final observation in info["final_obs"], and declare:\n'
    f"{how_to_declare(AutoresetMode.SAME_STEP)}"
)


class _Step(NamedTuple):
    obs: Columns
    reward: Array
    ended: Array


def autoreset_findings(env: AnyVectorEnv, spec: Spec) -> Iterator[Finding]:
    """Skips Gymnasium's own vector envs, and same-step mode, which every run checks by its final observations."""
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return
    mode = declared_mode(env)
    with contextlib.suppress(InvalidStep):  # the random rollout has reported it
        if mode is not AutoresetMode.SAME_STEP and (evidence := _evidence_of_other_mode(env, spec, mode)):
            yield Finding(f"it declares the autoreset mode {mode.name}, but {evidence}.", _FIX)


def _evidence_of_other_mode(env: AnyVectorEnv, spec: Spec, mode: AutoresetMode) -> str | None:
    rng, actions, deadline = action_stream(), list[Array](), time.monotonic() + _MAX_SECONDS
    first, other_first = (_observed(env, spec, env.reset(seed=seed)[0]) for seed in (1, 0))
    last = before = _Step(other_first, np.zeros(env.num_envs), np.zeros(env.num_envs, bool))
    while not last.ended.any():
        if time.monotonic() > deadline:
            return None
        actions.append(random_actions(spec.action, last.obs, rng))
        before, last = last, _step(env, spec, actions[-1])
    ended = last.ended

    def equal_where_ended(one: Columns, other: Columns) -> bool:
        return data_equivalence(select_rows(one, ended), select_rows(other, ended), exact=True)

    is_at_start = (
        equal_where_ended(first, other_first)
        and equal_where_ended(last.obs, first)
        and not equal_where_ended(last.obs, before.obs)
    )
    if mode is AutoresetMode.DISABLED:
        env.reset(options={"reset_mask": ended.copy()})
        return "an episode's last observation is the one that every episode starts with" if is_at_start else None
    after = _step(env, spec, random_actions(spec.action, before.obs, rng))
    if after.ended[ended].any() or after.reward[ended].any():
        return "the step after an episode's end, which is only to reset it, has a reward or ends an episode"
    if is_at_start and not equal_where_ended(after.obs, first):
        return "an episode's last step gives the next one's first observation"
    for _ in range(_TRIES):
        results = [
            _replayed(env, spec, [*actions, final]) for final in [random_actions(spec.action, before.obs, rng)] * 2
        ]
        if not equal_where_ended(*results):  # it is not repeatable, so a difference would prove nothing
            return None
        if not equal_where_ended(results[0], after.obs):
            return "the step after an episode's end, which is only to reset it, depends on the action"
    return None


def _replayed(env: AnyVectorEnv, spec: Spec, actions: list[Array]) -> Columns:
    env.reset(seed=0)
    return [_step(env, spec, action) for action in actions][-1].obs


def _step(env: AnyVectorEnv, spec: Spec, actions: Array) -> _Step:
    observation, reward, terminated, truncated, _ = env.step(actions.copy())
    ended = np.logical_or(as_array(terminated), as_array(truncated))
    return _Step(_observed(env, spec, observation), as_array(reward).copy(), ended)


def _observed(env: AnyVectorEnv, spec: Spec, observation: Any) -> Columns:
    return validate_obs(spec, observation, (env.num_envs,))
