"""The wrappers that a config lists."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit
from pydantic import BeforeValidator, Field, JsonValue

from volery.common.errors import UserError, summary
from volery.common.imports import import_object, path_of
from volery.common.settings import listed

Entry = dict[str, JsonValue]
"""A wrapper's import path under `name`, and its arguments."""


def _entries(value: Any) -> Any:
    entries = [item if isinstance(item, dict) else {"name": item} for item in listed(value)]
    entries = [entry | {"name": path_of(entry.get("name"))} for entry in entries]
    if not all(isinstance(entry["name"], str) for entry in entries):
        example = json.dumps([{"name": "gymnasium.wrappers:TimeLimit", "max_episode_steps": 500}])
        raise ValueError(f"must list import paths, or tables with one as their name, such as {example}")
    return entries


Wrappers = Annotated[tuple[Entry, ...], Field(max_length=64), BeforeValidator(_entries)]


def wrap(env: Any, entries: Iterable[Entry], directory: Path) -> Any:
    """The first is innermost."""
    kind = VectorEnv if isinstance(env, VectorEnv) else gym.Env
    for entry in entries:
        name, arguments = str(entry["name"]), {key: value for key, value in entry.items() if key != "name"}
        wrapper = import_object(name, directory)
        if kind is VectorEnv and isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper):
            raise UserError(f"{name} wraps one environment, but this is a vector env. Use a VectorWrapper.")
        inner = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)]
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
            env = wrapper(env, **arguments)
        except Exception as error:
            raise UserError(f"the wrapper {name} cannot be made with {arguments}: {summary(error)}") from error
        if not isinstance(env, kind):
            raise UserError(f"the wrapper {name} returned a {type(env).__name__}, not a gymnasium.{kind.__name__}.")
    return env


def layers(env: Any) -> Iterator[Any]:
    """An environment's wrappers from the outside in, and then itself."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from layers(env.env)
