"""Applying the wrappers that a config lists, and inspecting the wrappers around an environment."""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit
from pydantic import BeforeValidator, Field, JsonValue

from volery.actors.multi_agent import ParallelAgents, is_pettingzoo
from volery.actors.native_envs import EnvPoolVectorEnv
from volery.actors.tensor_env import TensorEnv
from volery.common.errors import UserError, summarize_error
from volery.common.settings import as_list
from volery.common.user_code import UserCodeGuard, import_object, import_path_of

WrapperEntry = dict[str, JsonValue]
"""A wrapper's import path under `name`, and its arguments."""

_NO_TIME_LIMIT = 10**9  # EnvPool writes 2**31 - 1 for none
_NORMALIZING_WRAPPERS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


def _parse_entries(value: Any) -> Any:
    entries = [item if isinstance(item, dict) else {"name": item} for item in as_list(value)]
    entries = [entry | {"name": import_path_of(entry.get("name"))} for entry in entries]
    if not all(isinstance(entry["name"], str) for entry in entries):
        example = json.dumps([{"name": "gymnasium.wrappers:TimeLimit", "max_episode_steps": 500}])
        raise ValueError(f"must list import paths, or tables with one as their name, such as {example}")
    return entries


Wrappers = Annotated[tuple[WrapperEntry, ...], Field(max_length=64), BeforeValidator(_parse_entries)]


def wrap(env: Any, entries: Iterable[WrapperEntry], directory: Path, objects: Mapping[str, Any]) -> Any:
    """Applies the wrappers in order, so the first is innermost."""
    env_type = VectorEnv if isinstance(env, VectorEnv) else gym.Env
    for entry in entries:
        name, arguments = str(entry["name"]), {key: value for key, value in entry.items() if key != "name"}
        wrapper = objects.get(name) or import_object(name, directory)
        if env_type is VectorEnv and isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper):
            raise UserError(f"{name} wraps one environment, but this is a vector env. Use a VectorWrapper.")
        inner = [layer._max_episode_steps for layer in wrapper_chain(env) if isinstance(layer, TimeLimit)]
        if (
            wrapper is TimeLimit
            and isinstance(steps := arguments.get("max_episode_steps"), int)
            and min(inner, default=steps) < steps
        ):
            raise UserError(
                f"a TimeLimit of {steps:,} cannot lengthen the one of {min(inner):,} that the environment has.\n"
                f"""For a Gymnasium id, give --env-kwargs '{{"max_episode_steps": {steps}}}'."""
            )
        try:
            env = wrapper(env, **copy.deepcopy(arguments))
        except Exception as error:
            raise UserError(f"the wrapper {name} cannot be made with {arguments}: {summarize_error(error)}") from error
        if not (isinstance(env, env_type) or is_pettingzoo(env)):
            raise UserError(f"the wrapper {name} returned a {type(env).__name__}, not a gymnasium.{env_type.__name__}.")
    return env


def wrapper_chain(env: Any) -> Iterator[Any]:
    """Yields the wrappers from the outside in, then the environment, then the same for a SyncVectorEnv's envs."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper | TensorEnv):
        yield from wrapper_chain(env.env)
    elif isinstance(env, SyncVectorEnv):
        for sub_env in env.envs:
            yield from wrapper_chain(sub_env)
    elif isinstance(env, ParallelAgents):
        yield from wrapper_chain(env.parallel)
    elif is_pettingzoo(env) and is_pettingzoo(inner := vars(env).get("env", vars(env).get("aec_env"))):
        yield from wrapper_chain(inner)


def time_limit(env: Any) -> int | None:
    """The time limit in the environment's own steps. For a vector env, the longest of its sub-environments'."""
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(inner.call("has_wrapper_attr", "_max_episode_steps")):
        limits = [max(inner.get_attr("_max_episode_steps"))]
    elif isinstance(inner, SyncVectorEnv):
        limits = []
    else:
        limits = [layer._max_episode_steps for layer in wrapper_chain(env) if isinstance(layer, TimeLimit)]
        limits += [inner.time_limit] if isinstance(inner, EnvPoolVectorEnv | TensorEnv) and inner.time_limit else []
    limit: int | None = min(limits, default=env.spec.max_episode_steps if env.spec else None)
    return limit if limit and limit < _NO_TIME_LIMIT else None


def takes_reset_mask(env: Any) -> bool:
    """Whether it is one of Gymnasium's own vector envs, without a wrapper that might ignore the mask."""
    return isinstance(env.env if isinstance(env, _Guarded) else env, SyncVectorEnv | AsyncVectorEnv)


def refuse_normalizing(env: Any) -> None:
    """Raises UserError for a normalising wrapper, also around an environment that this one holds as an attribute."""
    inner = env.unwrapped
    nested = [
        value
        for layer in wrapper_chain(env)
        for value in vars(layer).values()
        if isinstance(value, gym.Env | VectorEnv)
    ]
    every_layer = [layer for each in (env, *nested) for layer in wrapper_chain(each)]
    for attribute, name in _NORMALIZING_WRAPPERS.items():
        wrapper_types = getattr(gym.wrappers, name), getattr(gym.wrappers.vector, name)
        in_other_processes = isinstance(inner, AsyncVectorEnv) and any(inner.call("has_wrapper_attr", attribute))
        if in_other_processes or any(isinstance(layer, wrapper_types) for layer in every_layer):
            raise UserError(
                f"the environment is wrapped in {name}, whose statistics would not be saved with the policy.\n"
                "Leave it out. Volery standardises observations and scales rewards itself, and reports raw units."
            )


class _Guarded:
    """Makes every call to the environment through a `UserCodeGuard`."""

    env: Any
    guard: UserCodeGuard

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        # `options` is left out unless it is set, as the user's reset may not take it.
        return self.guard.call(self.env.reset, seed=seed, **({} if options is None else {"options": options}))

    def step(self, action: Any) -> Any:
        return self.guard.call(self.env.step, action)

    def render(self) -> Any:
        return self.guard.call(self.env.render)

    def close(self, **kwargs: Any) -> None:
        try:
            self.guard.call(self.env.close, **kwargs)
        finally:
            self.guard.end_children_at_exit()


class _GuardedEnv(_Guarded, gym.Wrapper[Any, Any, Any, Any]):
    pass


class _GuardedVectorEnv(_Guarded, VectorWrapper):
    pass


def guarded(env: Any, guard: UserCodeGuard) -> Any:
    wrapper = _GuardedVectorEnv(env) if isinstance(env, VectorEnv) else _GuardedEnv(env)
    wrapper.guard = guard
    return wrapper
