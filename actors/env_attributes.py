"""Changing the attributes of an actor's environments while they run, as a curriculum does."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv
from pydantic import JsonValue

from volery.actors.wrappers import wrapper_chain
from volery.common.errors import UserError, did_you_mean, summarize_error
from volery.common.messages import EnvChange, EnvChangeResult

_ABSENT = object()


class EnvAttributes:
    """Keeps the attributes of some environments at the values that the supervisor publishes."""

    def __init__(self, accepted: Mapping[str, JsonValue] | None = None) -> None:
        """`accepted` are the values that the run has already. They are set before an environment's first reset."""
        self.result = EnvChangeResult()
        self._values = dict(accepted or {})
        self._envs: list[Any] = []

    def add(self, env: Any) -> None:
        self._envs.append(env)
        for name, value in self._values.items():
            _set(env, name, value, may_create=True)  # the env may create it only in its reset

    def follow(self, change: EnvChange) -> None:
        if change.number <= self.result.number:
            return
        error = None
        try:
            for name, value in change.values.items():
                if self._values.get(name, _ABSENT) != value:
                    for env in self._envs:
                        _set(env, name, value, may_create=False)
                    self._values[name] = value
        except Exception as failure:  # noqa: BLE001 (a property's setter is the user's code)
            error = str(failure) if isinstance(failure, UserError) else summarize_error(failure)
        self.result = EnvChangeResult(number=change.number, error=error)


def _set(env: Any, name: str, value: JsonValue, may_create: bool) -> None:
    """Sets it on every layer that has it. `hasattr` would also be true of a wrapper that only passes it on."""
    layers = list(wrapper_chain(env))
    owners = [layer for layer in layers if inspect.getattr_static(layer, name, _ABSENT) is not _ABSENT]
    if isinstance(inner := layers[-1], AsyncVectorEnv) and (may_create or all(inner.call("has_wrapper_attr", name))):
        inner.set_attr(name, [value] * inner.num_envs)
    elif not owners and may_create:
        owners = [layer for layer in layers if type(layer) is type(inner)]
    elif not owners:
        hint = did_you_mean(name, [key for layer in layers for key in dir(layer) if not key.startswith("_")])
        raise UserError(f"the environment has no attribute {name}.{hint}")
    for owner in owners:
        if inspect.isroutine(old := getattr(owner, name, None)):
            raise UserError(f"the environment's {name} is a method. Make it an attribute, or a property with a setter.")
        setattr(owner, name, _like(old, value))


def _like(old: Any, value: JsonValue) -> Any:
    """A list becomes what it replaces: an array, a tensor or a tuple."""
    if isinstance(value, list) and isinstance(old, np.ndarray):
        return np.array(value, old.dtype if old.dtype.kind == "f" else None)
    if hasattr(old, "new_tensor"):
        return old.new_tensor(value)
    return tuple(value) if isinstance(value, list) and isinstance(old, tuple) else copy.deepcopy(value)
