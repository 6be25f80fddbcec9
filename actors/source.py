"""From an env id to an environment: a Gymnasium id, `module:Id` or `module:factory`."""

import copy
import importlib
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import RepeatAction, TransformAction

from volery.actors import pool
from volery.actors.atari import FRAMES_PER_GAME, atari_factory
from volery.actors.config import AtariConfig, PixelsConfig
from volery.actors.rendering import choose_mujoco_gl, make_rendered
from volery.actors.spaces import DEFAULT_SIZE, describe
from volery.common.errors import UserError, nearest
from volery.common.spec import Spec

Env = gym.Env[Any, Any]
AnyVectorEnv = VectorEnv[Any, Any, Any]

_FEWEST_NATIVE = 8  # for fewer, NumPy costs more than a loop
_EXTRAS = {"gymnasium.envs.mujoco": "gymnasium[mujoco]", "gymnasium.envs.box2d": "gymnasium[box2d]"}


@dataclass(frozen=True)
class EnvFacts:
    spec: Spec
    time_limit: int | None


@dataclass(frozen=True)
class EnvSource:
    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    pixels: PixelsConfig = field(default_factory=PixelsConfig)
    atari: AtariConfig = field(default_factory=AtariConfig)
    directory: Path = field(default_factory=Path.cwd)
    """Where the user's own modules are imported from, in every process."""

    def make(self, count: int, training: bool = False) -> Env | AnyVectorEnv:
        """One environment, or a vector env if the factory makes that. Such a factory gets `count` as `num_envs`.

        An id's native vector env serves only for training, as its members may share one random stream.
        """
        if training and count >= _FEWEST_NATIVE and self._has_native_vector:
            return gym.make_vec(self._registered_id, count, "vector_entry_point", **self.kwargs)
        if not self.pixels.render:
            env: Env | AnyVectorEnv = self._make(count)
            return env
        choose_mujoco_gl()
        is_mujoco = self._entry_point.startswith("gymnasium.envs.mujoco")
        if self.is_atari:
            raise UserError(f"{self.id} gives images already. Leave out pixels.render.")
        return make_rendered(partial(self._make, count), is_mujoco, self.pixels.size or DEFAULT_SIZE)

    def probe(self) -> EnvFacts:
        env = self.make(1)
        try:
            if isinstance(env, VectorEnv):
                spec = describe(env.single_observation_space, env.single_action_space, self.pixels)
            else:
                spec = describe(env.observation_space, env.action_space, self.pixels)
            limit = env.time_limit if isinstance(env, pool.Pool) else env.spec.max_episode_steps if env.spec else None
            frames = FRAMES_PER_GAME if self.is_atari else limit
            return EnvFacts(spec, frames and math.ceil(frames / self.pixels.action_repeat))
        finally:
            env.close()

    @property
    def is_atari(self) -> bool:
        return self._entry_point.startswith("ale_py.")

    @property
    def is_importable(self) -> bool:
        """Whether another process can find it, which it cannot if only the running script registered or defined it."""
        module = self.id.rpartition(":")[0]
        return module != "__main__" if module else self._entry_point.startswith(("gymnasium.", "ale_py."))

    def _make(self, count: int, **rendering: Any) -> Any:
        factory = self._factory()
        wants_count = "num_envs" in inspect.signature(factory).parameters
        kwargs = ({"num_envs": count} if wants_count else {}) | rendering | self.kwargs
        try:
            env = factory(**kwargs)
        except TypeError as error:
            if "argument" not in str(error):
                raise
            raise UserError(
                f"{self.id} cannot be made with the env_kwargs {rendering | self.kwargs}: {error}"
            ) from error
        except (gym.error.Error, ImportError) as error:
            raise UserError(f"{self.id} cannot be made: {self._explain(error)}") from error
        if not isinstance(env, gym.Env | VectorEnv):
            raise UserError(f"{self.id} returned a {type(env).__name__}, not a gymnasium.Env or a VectorEnv.")
        repeat = 1 if self.is_atari else self.pixels.action_repeat
        if isinstance(env, gym.Env):
            # Each repeat gets a copy, as an environment may change its action in place.
            return RepeatAction(TransformAction(env, copy.copy, None), repeat) if repeat > 1 else env
        if rendering or repeat > 1:
            raise UserError(
                f"{self.id} makes a vector env, to which pixels.render and pixels.action_repeat cannot be applied.\n"
                "Do those inside the factory, and give --pixels.action-repeat 1 in case a preset sets another."
            )
        return env

    @property
    def _entry_point(self) -> str:
        """Empty for a factory."""
        return str(gym.registry[self._registered_id].entry_point) if self._registered_id else ""

    @property
    def _registered_id(self) -> str:
        """Empty for a factory, or a pool."""
        self._module()
        return "" if self.id.startswith(pool.PREFIX) else _registered(self.id.rpartition(":")[2]) or ""

    @property
    def _has_native_vector(self) -> bool:
        """And nothing that only a single environment can be given."""
        if not self._registered_id or self.is_atari or self.pixels.render or self.pixels.action_repeat > 1:
            return False
        spec = gym.registry[self._registered_id]
        return spec.vector_entry_point is not None and not spec.additional_wrappers

    def _module(self) -> Any:
        name = self.id.rpartition(":")[0] or ("ale_py" if self.id.startswith("ALE/") else None)
        return self._import(name) if name else None

    def _factory(self) -> Callable[..., Any]:
        module, name = self._module(), self.id.rpartition(":")[2]
        if self.id.startswith(pool.PREFIX):
            return partial(pool.Pool, name)
        if registered := _registered(name):
            if self.is_atari:
                return atari_factory(registered, self.pixels, self.atari, self.kwargs)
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
                f"Install it with: pip install {error.name.replace('_', '-')}"
                if error.name in ("ale_py", "envpool")
                else f"Install it, or run from the folder that holds it (this is {self.directory})."
            )
            raise UserError(f"{self.id} needs the module {error.name}, which was not found.\n{way_out}") from error

    def _explain(self, error: Exception) -> str:
        for package, requirement in _EXTRAS.items():
            if self._entry_point.startswith(package) and isinstance(error, gym.error.DependencyNotInstalled):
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
