"""Several environments behind one interface: single ones stepped in a loop, or a vector env."""

import contextlib
import inspect
import traceback
from typing import Any

from gymnasium.vector import VectorEnv

from volery.actors.env_factory import AnyVectorEnv, Env, EnvFactory
from volery.actors.info import InfoReader
from volery.actors.masks import check_masks, with_final_mask
from volery.actors.step_result import (
    BatchedEnvs,
    InvalidStep,
    PrecisionCheck,
    StepResult,
    empty_result,
    validate_flags,
    validate_info,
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

    def reset(self, seeds: list[int]) -> StepResult:
        result = empty_result(self._spec, self.count)
        for index, seed in enumerate(seeds):
            self._reset(index, result, seed)
        return check_masks(self._spec, result)

    def step(self, actions: Array) -> StepResult:
        result = empty_result(self._spec, self.count)
        for index, env in enumerate(self._envs):
            if index in self._needs_reset:
                continue
            # A copy, so that an environment which changes its action in place does not change what is stored.
            returned: tuple[Any, ...] = env.step(actions[index].copy())
            if len(returned) == 4:
                raise UserError(_OLD_API_MESSAGE)
            observation, reward, terminated, truncated, info = returned
            if terminated or truncated:
                observation = with_final_mask(self._spec, observation)
            try:
                if terminated or truncated:
                    validate_flags("terminated", terminated)
                    validate_flags("truncated", truncated)
                result.reward[index] = validate_reward(reward)
                for name, value in validate_obs(self._spec, observation).items():
                    result.final_obs[name][index] = value
                result.info += validate_info(self._info.read(info, index)) if info else ()
            except InvalidStep as problem:
                result.problems[index] = str(problem)
            else:
                self._precision_check.add(observation)
                result.stepped[index] = True
                result.terminated[index], result.truncated[index] = bool(terminated), bool(truncated)
        to_reset = (result.terminated | result.truncated | ~result.stepped).nonzero()[0]
        if len(to_reset):
            result.obs = {name: value.copy() for name, value in result.final_obs.items()}
            for index in to_reset.tolist():
                self._reset(index, result)
        return check_masks(self._spec, result)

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


def make_envs(factory: EnvFactory, spec: Spec, count: int, training: bool = False, first_index: int = 0) -> BatchedEnvs:
    info = InfoReader(factory.info_keys, factory.reward_keys if training else ())
    with contextlib.ExitStack() as opened:
        first = factory.make(count, training, first_index)
        opened.callback(first.close)
        if isinstance(first, VectorEnv):
            lives_end_episodes = training and factory.name.is_atari and factory.atari.life_ends_episode
            envs: BatchedEnvs = VectorEnvAdapter(first, spec, info, lives_end_episodes)
        else:
            indices = range(first_index + 1, first_index + count)
            rest = [opened.enter_context(contextlib.closing(factory.make(count, index=index))) for index in indices]
            envs = SerialEnvs([first, *(env for env in rest if not isinstance(env, VectorEnv))], spec, info)
        opened.pop_all()
    return envs


def as_envs(env: Env | AnyVectorEnv, spec: Spec, info: InfoReader | None = None) -> BatchedEnvs:
    return VectorEnvAdapter(env, spec, info) if isinstance(env, VectorEnv) else SerialEnvs([env], spec, info)
