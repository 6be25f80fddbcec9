"""Making an environment as the config describes it: with its arguments, wrappers, rendering and action repeat."""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import RepeatAction, TransformAction

from volery.actors.autoreset import copy_final_observations, declared_mode
from volery.actors.config import AtariConfig, PixelsConfig
from volery.actors.env_id import EnvId
from volery.actors.images import DEFAULT_SIZE
from volery.actors.masks import refuse_unseen_mask, with_mask
from volery.actors.multi_agent import ParallelAgents, agent_count, is_pettingzoo
from volery.actors.native_envs import ENVPOOL_PREFIX, FRAMES_PER_GAME, EnvPoolVectorEnv, atari_factory
from volery.actors.rendering import choose_mujoco_gl, make_rendered, require_gl
from volery.actors.spaces import spec_from_spaces
from volery.actors.tensor_env import TensorEnv, as_tensor_env
from volery.actors.wrappers import WrapperEntry, guarded, refuse_normalizing, time_limit, wrap, wrapper_chain
from volery.common import machine
from volery.common.errors import UserError, did_you_mean, summarize_error
from volery.common.python_objects import Objects, find_object
from volery.common.spec import Spec
from volery.common.user_code import UserCodeExited, UserCodeGuard

Env = gym.Env[Any, Any]
AnyVectorEnv = VectorEnv[Any, Any, Any]

_REGISTRATION = "registration"
_MIN_NATIVE_VECTOR_ENVS = 8  # with fewer, NumPy's overhead makes a loop faster


@dataclass(frozen=True)
class EnvInfo:
    """What `EnvFactory.probe` learns by making an environment once."""

    spec: Spec
    time_limit: int | None
    spaces: tuple[gym.Space[Any], gym.Space[Any]]
    """The observation space and the action space of a single environment."""
    registered: str | None = None
    """The environment's Gymnasium id, if it has one, even when a factory function made it."""
    classes: tuple[str, ...] = ()
    """The import paths of the environment's class and its wrappers."""
    first_bytes: int = 0
    """The memory that making the first environment took, including its imports and subprocesses."""
    is_tensor_env: bool = False
    fixed_envs: int | None = None
    """The size of a tensor env that does not take it from `num_envs`."""
    agents: int | None = None
    """The possible agents of a PettingZoo env."""


_PROBE_CACHE: ContextVar[dict[str, EnvInfo] | None] = ContextVar("probed", default=None)


_KEPT: dict[str, AnyVectorEnv] = {}
"""The tensor envs that `probe_and_keep` has made in this process, until `make` hands them out."""


def close_kept_envs() -> None:
    while _KEPT:
        _KEPT.popitem()[1].close()


@contextlib.contextmanager
def caching_probes() -> Iterator[None]:
    """Caches the results of `probe`. Use it to check many configs, as a simulator may take long to start."""
    token = _PROBE_CACHE.set({})
    try:
        yield
    finally:
        _PROBE_CACHE.reset(token)


@dataclass(frozen=True)
class EnvFactory:
    """Everything that is needed to make a run's environment, in any process."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    pixels: PixelsConfig = field(default_factory=PixelsConfig)
    atari: AtariConfig = field(default_factory=AtariConfig)
    wrappers: tuple[WrapperEntry, ...] = ()
    info_keys: tuple[str, ...] = ()
    action_mask: str = "auto"
    directory: Path = field(default_factory=Path.cwd)
    """Where the user's own modules are imported from, in every process."""
    reward_keys: tuple[str, ...] = ()
    """The `info_keys` that the algorithm learns from as rewards."""
    intervention_key: str | None = None
    """The info key that holds the executed action, in steps where that was not the policy's."""
    may_be_tensor_env: bool = True
    """False once a probe has shown that it is not, as finding out takes a reset."""
    for_evaluation: bool = False
    """Whether it makes the envs that score a policy. A factory function is told so if it has that parameter."""
    objects: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """By name, the factory or the id's registration, and the wrappers, if only the user's own process has them."""

    def with_objects(self) -> Self:
        """Takes along what another process could not find."""
        is_id = self.id.startswith("__main__:") and self.id.removeprefix("__main__:") in gym.registry
        names = {str(entry["name"]): "wrappers" for entry in self.wrappers} | ({} if is_id else {self.id: "env"})
        objects = {name: found for name, setting in names.items() if (found := find_object(name, setting))}
        spec = replace(self, objects=objects).name.local_spec
        return replace(self, objects=Objects(objects | ({_REGISTRATION: spec} if spec else {})))

    def make(self, count: int, training: bool = False, index: int = 0) -> Env | AnyVectorEnv:
        """Returns one environment, or a vector env.

        A factory function gets `count` as `num_envs` and `index` as `env_index`, if it has those parameters. An id's
        native vector env is used only for training, as its sub-environments may share one random stream.
        """
        if kept := _KEPT.pop(self.cache_key, None):
            return kept
        if self.pixels.render:
            choose_mujoco_gl()
        guard = UserCodeGuard(self.id, self.name.import_working_directory())
        env: Env | AnyVectorEnv = guarded(guard.call(self._make_unguarded, count, training, index), guard)
        with contextlib.ExitStack() as opened:
            opened.callback(env.close)
            refuse_normalizing(env)
            if isinstance(env, VectorEnv):
                declared_mode(env)
                copy_final_observations(env)
            opened.pop_all()
        return env

    def _make_unguarded(self, count: int, training: bool, index: int) -> Any:
        if training and count >= _MIN_NATIVE_VECTOR_ENVS and self._has_native_vector:
            return gym.make_vec(self.name.registered, count, "vector_entry_point", **copy.deepcopy(self.kwargs))
        if not self.pixels.render:
            return self._make(count, index)
        if self.name.is_atari:
            raise UserError(f"{self.id} gives images already. Leave out pixels.render.")
        rendered = make_rendered(
            partial(self._make, count, index), self.name.is_mujoco, self.pixels.size or DEFAULT_SIZE
        )
        return with_mask(rendered, self.action_mask)

    def make_for_video(self) -> Env | AnyVectorEnv:
        """Makes one environment with rendering on, if it takes `render_mode`."""
        choose_mujoco_gl()
        factory = replace(self, for_evaluation=True)
        if self.pixels.render or not (self.name.is_mujoco or "render_mode" in self._parameters):
            return factory.make(1)
        if self.name.is_mujoco:
            require_gl()
        return replace(factory, kwargs=self.kwargs | {"render_mode": "rgb_array"}).make(1)

    def probe(self) -> EnvInfo:
        """Inside `caching_probes`, an environment that has been probed is not made again."""
        if (known := _PROBE_CACHE.get()) is None:
            return self._probe()
        if (env_info := known.get(key := self.cache_key)) is None:
            env_info = known[key] = self._probe()
        return replace(env_info, spec=spec_from_spaces(*env_info.spaces, self.pixels))

    def probe_and_keep(self, count: int, index: int) -> EnvInfo:
        """A tensor env is not closed, but is what this process's next `make` returns: it may take minutes to build."""
        return self._probe(count, index, keep=True)

    @property
    def cache_key(self) -> str:
        """A cache key: equal for factories that make the same environment, however its observations are processed."""
        pixels = self.pixels
        images = (pixels.size, pixels.grey, pixels.per_key) if pixels.render or self.name.is_atari else None
        env_settings = self.id, self.kwargs, self.wrappers, self.action_mask, self.atari, self.directory
        return repr((*env_settings, pixels.render, pixels.action_repeat, images))

    def _probe(self, count: int = 1, index: int = 0, keep: bool = False) -> EnvInfo:
        grown = machine.growth_meter()
        try:
            env = self.make(count, index=index)
        except (UserError, UserCodeExited):
            raise
        except Exception as error:
            raise UserError(f"{self.id} cannot be made: {self.name.explain(error)}") from error
        with contextlib.ExitStack() as opened:
            opened.callback(env.close)
            frames = FRAMES_PER_GAME if self.name.is_atari else time_limit(env)
            inner = env.unwrapped
            tensor_envs = inner.num_envs if isinstance(inner, TensorEnv) else None
            follows_count = tensor_envs == count and "num_envs" in self._parameters.keys() - self.kwargs.keys()
            layers = [layer for layer in wrapper_chain(env) if not isinstance(layer, TensorEnv)]
            env_info = EnvInfo(
                spec_from_spaces(*single_spaces(env), self.pixels),
                frames and math.ceil(frames / self.pixels.action_repeat),
                single_spaces(env),
                inner.task
                if isinstance(inner, EnvPoolVectorEnv)
                else self.name.registered or getattr(inner.spec, "id", None),
                tuple({f"{type(layer).__module__}:{type(layer).__qualname__}" for layer in layers}),
                grown() // count,
                is_tensor_env=tensor_envs is not None,
                fixed_envs=None if follows_count else tensor_envs,
                agents=agent_count(env),
            )
            if keep and tensor_envs and isinstance(env, VectorEnv):
                _KEPT[self.cache_key] = env
                opened.pop_all()
        return env_info

    @property
    def looks_batched(self) -> bool:
        """Whether it may be a tensor env, as far as its signature tells."""
        is_vector_class = isinstance(creator := self._creator(), type) and issubclass(creator, VectorEnv)
        return (is_vector_class or "num_envs" in self._parameters) and not self._is_built_in_vector

    @property
    def default_envs(self) -> int | None:
        """The default of the factory's own `num_envs`."""
        default = getattr(self._parameters.get("num_envs"), "default", None)
        return default if isinstance(default, int) else None

    @property
    def _is_built_in_vector(self) -> bool:
        return self.name.is_atari or self.id.startswith(ENVPOOL_PREFIX)

    @property
    def name(self) -> EnvId:
        if spec := self.objects.get(_REGISTRATION):
            gym.registry.setdefault(spec.id, spec)
        return EnvId(self.id, self.directory, self.id in self.objects)

    @property
    def makes_identical_copies(self) -> bool:
        """Whether all copies are alike, so that a seed starts the same episode in any of them, however many there
        are."""
        return not {"num_envs", "env_index"} & {*self._parameters}

    def _make(self, count: int, index: int, **rendering: Any) -> Any:
        factory, optional_kwargs = self._creator(), {"num_envs": count, "env_index": index}
        optional_kwargs |= {"for_evaluation": True} if self.for_evaluation else {}
        kwargs = (
            {name: value for name, value in optional_kwargs.items() if name in self._parameters}
            | rendering
            | self.kwargs
        )
        try:
            env = factory(**copy.deepcopy(kwargs))  # an environment may change what it is given
        except TypeError as error:
            if index:  # a role's environment: these arguments have worked before, so a restart may help
                raise
            cause = summarize_error(error.__cause__ or error)  # gym.make raises a new error, without the place
            raise UserError(
                f"{self.id} cannot be made with the env_kwargs {rendering | self.kwargs}: {cause}"
            ) from error
        except (gym.error.Error, ImportError) as error:
            raise UserError(f"{self.id} cannot be made: {self.name.explain(error)}") from error
        if is_pettingzoo(env):
            return self._with_shared_policy(env)
        if not isinstance(env, gym.Env | VectorEnv):
            raise UserError(
                f"{self.id} returned a {type(env).__name__}, not a gymnasium.Env or a VectorEnv.\n"
                "Subclass gymnasium.Env. An environment with the old Gym API can be wrapped by the package shimmy."
            )
        env = wrap(env, self.wrappers, self.directory, self.objects)
        if self.may_be_tensor_env and not self._is_built_in_vector:
            env = as_tensor_env(env) or env
        if rendering or isinstance(env, VectorEnv):
            refuse_unseen_mask(env, self.action_mask)
        repeat = 1 if self.name.is_atari else self.pixels.action_repeat
        if isinstance(env, gym.Env):
            # Each repeat gets a copy, as an environment may change its action in place.
            env = RepeatAction(TransformAction(env, copy.copy, None), repeat) if repeat > 1 else env
            return env if rendering else with_mask(env, self.action_mask)
        if rendering or repeat > 1:
            raise UserError(
                f"{self.id} makes a vector env, to which pixels.render and pixels.action_repeat cannot be applied.\n"
                "Apply those inside the factory, and give --pixels.action-repeat 1 in case a preset sets another."
            )
        return env

    def _with_shared_policy(self, env: Any) -> Env:
        if self.pixels.render or self.pixels.action_repeat > 1 or self.action_mask == "info":
            raise UserError(
                f"{self.id} has several agents, so pixels.render, pixels.action_repeat and an action mask in the info "
                "cannot be used.\nApply those inside the factory. A mask in each agent's observation is used."
            )
        return ParallelAgents(wrap(env, self.wrappers, self.directory, self.objects), self.id)

    @property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        """The parameters of the user's own function or class. For an id, that is the entry point behind `gym.make`."""
        creator: Any = self._creator()
        if self.name.registered and not self.name.is_atari:
            creator = gym.registry[self.name.registered].entry_point
        try:
            return inspect.signature(load_env_creator(creator) if isinstance(creator, str) else creator).parameters
        except (gym.error.Error, ImportError):  # `make` reports these
            return {}

    @property
    def _has_native_vector(self) -> bool:
        """Whether the id has a vector entry point, and no setting needs a single environment."""
        if not self.name.registered or self.name.is_atari or self.pixels.render or self.pixels.action_repeat > 1:
            return False
        spec = gym.registry[self.name.registered]
        return (
            spec.vector_entry_point is not None
            and not spec.additional_wrappers
            and not self.wrappers
            and self.action_mask != "info"
        )

    def _creator(self) -> Callable[..., Any]:
        module, name = self.name.module(), self.id.rpartition(":")[2]
        if self.id.startswith(ENVPOOL_PREFIX):
            return partial(EnvPoolVectorEnv, name)
        if registered := self.name.registered:
            if self.name.is_atari:
                return atari_factory(registered, self.pixels, self.atari, self.kwargs)
            return partial(gym.make, registered, disable_env_checker=True)
        if callable(factory := self.objects.get(self.id) or getattr(module, name, None)):
            return factory  # type: ignore[no-any-return]
        known = [*gym.registry, *(vars(module) if module else ())]
        raise UserError(
            f"there is no environment {self.id}.{did_you_mean(name, known)}\n"
            "Give a Gymnasium id, or your own as module:Id or module:factory."
        )


def single_spaces(env: Env | AnyVectorEnv) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """The observation space and the action space of a single environment, also for a vector env."""
    is_vector = isinstance(env, VectorEnv)
    names = ("single_observation_space", "single_action_space") if is_vector else ("observation_space", "action_space")
    for name in names:
        if not isinstance(getattr(env, name, None), gym.Space):
            raise UserError(f"the environment has no {name}. Set it to a space from gymnasium.spaces.")
    return getattr(env, names[0]), getattr(env, names[1])
