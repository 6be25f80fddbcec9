"""From an env id to an environment: a Gymnasium id, `module:Id` or `module:factory`."""

import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id
from gymnasium.vector import VectorEnv

from volery.actors.spaces import describe
from volery.common.errors import UserError, nearest
from volery.common.spec import Spec

Env = gym.Env[Any, Any]
AnyVectorEnv = VectorEnv[Any, Any, Any]

_EXTRAS = {"gymnasium.envs.mujoco": "gymnasium[mujoco]", "gymnasium.envs.box2d": "gymnasium[box2d]"}


@dataclass(frozen=True)
class EnvFacts:
    spec: Spec
    time_limit: int | None


@dataclass(frozen=True)
class EnvSource:
    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    directory: Path = field(default_factory=Path.cwd)
    """Where the user's own modules are imported from, in every process."""

    def make(self, count: int) -> Env | AnyVectorEnv:
        """One environment, or a vector env if the factory makes that. Such a factory gets `count` as `num_envs`."""
        factory = self._factory()
        wants_count = "num_envs" in inspect.signature(factory).parameters
        try:
            env = factory(**({"num_envs": count} if wants_count else {}) | self.kwargs)
        except TypeError as error:
            if "argument" not in str(error):
                raise
            raise UserError(f"{self.id} cannot be made with the env_kwargs {self.kwargs}: {error}") from error
        except (gym.error.Error, ImportError) as error:
            raise UserError(f"{self.id} cannot be made: {self._explain(error)}") from error
        if not isinstance(env, gym.Env | VectorEnv):
            raise UserError(f"{self.id} returned a {type(env).__name__}, not a gymnasium.Env or a VectorEnv.")
        return env

    def probe(self) -> EnvFacts:
        env = self.make(1)
        try:
            if isinstance(env, VectorEnv):
                spec = describe(env.single_observation_space, env.single_action_space)
            else:
                spec = describe(env.observation_space, env.action_space)
            return EnvFacts(spec, env.spec.max_episode_steps if env.spec else None)
        finally:
            env.close()

    @property
    def is_importable(self) -> bool:
        """Whether another process can find it, which it cannot if only the running script registered or defined it."""
        module, _, name = self.id.rpartition(":")
        if module:
            return module != "__main__"
        entry_point = gym.registry[registered].entry_point if (registered := _registered(name)) else None
        return str(entry_point).startswith(("gymnasium.", "ale_py."))

    def _factory(self) -> Callable[..., Any]:
        module_name, _, name = self.id.rpartition(":")
        if name.startswith("ALE/") and not module_name:
            module_name = "ale_py"
        module = self._import(module_name) if module_name else None
        if registered := _registered(name):
            return partial(gym.make, registered, disable_env_checker=True)
        if callable(factory := getattr(module, name, None)):
            return factory  # type: ignore[no-any-return]
        known = [*gym.registry, *(vars(module) if module else ())]
        raise UserError(
            f"there is no environment {self.id}.{nearest(name, known)}\n"
            "Give a Gymnasium id, or your own as module:Id or module:factory."
        )

    def _import(self, name: str) -> Any:
        if str(self.directory) not in sys.path:
            sys.path.insert(0, str(self.directory))
        if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
            raise UserError(f"{name} is not a module name. For the file envs/arm.py, write envs.arm:NAME.")
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            way_out = (
                "Install it with: pip install ale-py"
                if error.name == "ale_py"
                else f"Install it, or run from the folder that holds it (this is {self.directory})."
            )
            raise UserError(f"{self.id} needs the module {error.name}, which was not found.\n{way_out}") from error

    def _explain(self, error: Exception) -> str:
        registered = _registered(self.id.rpartition(":")[2])
        entry_point = str(gym.registry[registered].entry_point) if registered else ""
        for package, requirement in _EXTRAS.items():
            if entry_point.startswith(package) and isinstance(error, gym.error.DependencyNotInstalled):
                return f'its simulator is not installed.\nInstall it with: pip install "{requirement}"'
        return str(error)


def _registered(name: str) -> str | None:
    """The registered id that `name` stands for: without a version, the highest."""
    try:
        namespace, base, version = parse_env_id(name)
    except gym.error.Error:
        return None
    full = get_env_id(namespace, base, find_highest_version(namespace, base) if version is None else version)
    return full if full in gym.registry else None
