"""Several environments behind one interface: single ones stepped in a loop, or a vector env."""

import contextlib
import inspect
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from volery.actors.env_factory import AnyVectorEnv, Env, EnvFactory
from volery.actors.info import InfoReader
from volery.actors.interventions import InterventionKey
from volery.actors.masks import check_masks, with_final_mask
from volery.actors.multi_agent import MultiAgentEnvs, agent_count
from volery.actors.step_result import (
    BatchedEnvs,
    InvalidStep,
    PrecisionCheck,
    StepResult,
    convert_obs,
    empty_result,
    obs_problems,
    read_flags,
    validate_obs,
    validate_reward,
)
from volery.actors.vector_adapter import VectorEnvAdapter
from volery.actors.wrappers import wrapper_chain
from volery.common.errors import UserError
from volery.common.spec import Array, Spec

_OLD_API_MESSAGE = (
    "the environment has the old Gym API.\n"
    "It needs reset(self, *, seed=None, options=None), which returns (observation, info), and a step() that returns\n"
    "(observation, reward, terminated, truncated, info)."
)


class SerialEnvs:
    """Single environments, stepped in a loop.

    One that returns an invalid value, such as a NaN, is reset, and the others go on undisturbed.
    """

    def __init__(self, envs: list[Env], spec: Spec, info: InfoReader | None = None) -> None:
        self._info, self._precision_check = info or InfoReader(), PrecisionCheck(spec)
        self.count = len(envs)
        self._envs = envs
        self._spec = spec
        self._needs_reset: set[int] = set()  # those whose last reset returned an invalid observation
        leaf = spec.observation.get("obs")
        self._plain_obs = (leaf.shape, np.dtype(leaf.dtype)) if leaf and not leaf.picture else None
        """The shape and dtype of an observation that needs no conversion."""

    def reset(self, seeds: list[int]) -> StepResult:
        result = empty_result(self._spec, self.count)
        for index, seed in enumerate(seeds):
            self._reset(index, result, seed)
        return check_masks(self._spec, result)

    def step(self, actions: Array) -> StepResult:
        result = empty_result(self._spec, self.count)
        actions = actions.copy()  # so that an environment which changes its action in place leaves what is stored
        to_reset = set(self._needs_reset)
        for index, env in enumerate(self._envs):
            if index not in self._needs_reset and not self._record(index, env.step(actions[index]), result):
                to_reset.add(index)
        if problems := obs_problems(self._spec, result.final_obs):
            result.problems |= problems
            result.stepped[list(problems)] = result.terminated[list(problems)] = result.truncated[list(problems)] = (
                False
            )
            to_reset.update(problems)
        if to_reset:
            result.obs = {name: value.copy() for name, value in result.final_obs.items()}
            for index in sorted(to_reset):
                self._reset(index, result)
        result.is_uneventful = not to_reset
        return check_masks(self._spec, result)

    def _record(self, index: int, returned: tuple[Any, ...], result: StepResult) -> bool:
        """Copies what one env returned into `result`. Returns whether its episode goes on."""
        if len(returned) == 4:
            raise UserError(_OLD_API_MESSAGE)
        observation, reward, terminated, truncated, info = returned
        try:
            if has_ended := bool(terminated or truncated):
                observation = with_final_mask(self._spec, observation)
                if problems := read_flags("terminated", terminated)[1] or read_flags("truncated", truncated)[1]:
                    raise InvalidStep(problems[0])
            result.reward[index] = validate_reward(reward)
            if type(observation) is np.ndarray and (observation.shape, observation.dtype) == self._plain_obs:
                result.final_obs["obs"][index] = observation
            else:
                for name, value in convert_obs(self._spec, observation).items():
                    result.final_obs[name][index] = value
                self._precision_check.add(observation)
            for key, number in self._read_info(info).items() if info else ():
                if key not in result.info:
                    result.info[key] = np.full(self.count, np.nan)
                result.info[key][index] = number
        except InvalidStep as problem:
            result.problems[index] = str(problem)
            return False
        result.stepped[index] = True
        if has_ended:
            result.terminated[index], result.truncated[index] = bool(terminated), bool(truncated)
        return not has_ended

    def _read_info(self, info: Any) -> dict[str, float]:
        try:
            return self._info.read(info)
        except ValueError as error:
            raise InvalidStep(str(error)) from error

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # one that raises must not leave the others open
            for env in reversed(self._envs):
                stack.callback(env.close)

    def _reset(self, index: int, result: StepResult, seed: int | None = None) -> None:
        try:
            returned = self._envs[index].reset(seed=seed)
        except TypeError as error:
            if _is_old_reset_error(self._envs[index], error):
                raise UserError(_OLD_API_MESSAGE) from error
            raise
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise UserError(_OLD_API_MESSAGE)
        try:
            for name, value in validate_obs(self._spec, returned[0]).items():
                result.obs[name][index] = value
        except InvalidStep as problem:
            result.problems[index] = f"{problem} after a reset"
            for column in result.obs.values():  # or the policy would be given a NaN
                column[index] = 0
            self._needs_reset.add(index)
        else:
            result.is_first[index] = True
            self._needs_reset.discard(index)


def _is_old_reset_error(env: Env, error: TypeError) -> bool:
    """Whether the outermost `reset` that the error's traceback did not enter lacks `seed` or `options`."""
    entered = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    for layer in wrapper_chain(env):
        if getattr(inspect.unwrap(layer.reset), "__code__", None) not in entered:
            try:
                inspect.signature(layer.reset).bind_partial(seed=None, options=None)
            except TypeError:
                return True
            return False
    return False


def make_envs(
    factory: EnvFactory,
    spec: Spec,
    count: int,
    training: bool = False,
    first_index: int = 0,
    on_made: Callable[[Any], None] = lambda _: None,
) -> BatchedEnvs:
    """`on_made` is called with each environment or vector env."""
    factory = replace(factory, for_evaluation=not training)
    interventions = InterventionKey(key, spec.action) if (key := factory.intervention_key) else None
    info = InfoReader(factory.info_keys, factory.reward_keys if training else (), interventions)
    with contextlib.ExitStack() as opened:

        def make(index: int) -> Any:
            on_made(env := opened.enter_context(contextlib.closing(factory.make(count, training, index))))
            return env

        if isinstance(first := make(first_index), VectorEnv):
            lives_end_episodes = training and factory.name.is_atari and factory.atari.life_ends_episode
            envs: BatchedEnvs = VectorEnvAdapter(first, spec, info, lives_end_episodes)
        else:
            every = [first, *map(make, range(first_index + 1, first_index + count))]
            envs = (MultiAgentEnvs if agent_count(first) else SerialEnvs)(every, spec, info)
        opened.pop_all()
    return envs


def as_envs(env: Env | AnyVectorEnv, spec: Spec, info: InfoReader | None = None) -> BatchedEnvs:
    if isinstance(env, VectorEnv):
        return VectorEnvAdapter(env, spec, info)
    return (MultiAgentEnvs if agent_count(env) else SerialEnvs)([env], spec, info)
