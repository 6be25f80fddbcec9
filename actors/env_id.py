"""What an env id stands for: a Gymnasium id, `module:Id` or `module:factory`."""

import contextlib
import copy
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from volery.actors.native_envs import ENVPOOL_PREFIX
from volery.common.errors import UserError, summarize_error
from volery.common.python_objects import find_object
from volery.common.user_code import IMPORT_DIRECTORIES, import_module

_ROBOTICS_PREFIXES: tuple[str, ...] = (
    "FetchReach",
    "FetchPush",
    "FetchSlide",
    "FetchPickAndPlace",
    "PointMaze_",
    "AntMaze_",
)
_ROBOTICS_PREFIXES += ("HandReach", "HandManipulate", "AdroitHand", "FrankaKitchen")
_LIBRARY_PREFIXES = "gymnasium.", "gymnasium_robotics.", "ale_py.", "volery."
_GYMNASIUM_EXTRAS = {"gymnasium.envs.mujoco": "gymnasium[mujoco]", "gymnasium.envs.box2d": "gymnasium[box2d]"}


@dataclass(frozen=True)
class EnvId:
    """The `env` setting, and the directory from which the user's modules are imported."""

    id: str
    directory: Path
    is_object: bool = False
    """Whether it names a function or class that only the user's own process could import."""

    def module(self) -> ModuleType | None:
        """Imports and returns the module that defines or registers the environment, if the id names one."""
        name = self.id.rpartition(":")[0] or ("ale_py" if self.id.startswith("ALE/") else None)
        if not name and self.id.startswith(_ROBOTICS_PREFIXES) and self.id not in gym.registry:
            name = "gymnasium_robotics"
        return import_module(name, self.id, self.directory) if name and not self.is_object else None

    @property
    def modules(self) -> list[str]:
        """The names of the module in the id, and of the module that holds a registered id's entry point."""
        named, entry_point = self.id.rpartition(":")[0], self._entry_point.rpartition(":")[0]
        return [name for name in (named, entry_point) if all(part.isidentifier() for part in name.split("."))]

    def import_working_directory(self) -> str | None:
        """The working directory that the environment's modules changed to when they were imported, if any."""
        for name in self.modules:
            with contextlib.suppress(UserError):  # `EnvFactory.make` reports it
                import_module(name, self.id, self.directory)
        return next((IMPORT_DIRECTORIES[name] for name in self.modules if name in IMPORT_DIRECTORIES), None)

    @property
    def registered(self) -> str:
        """The id in Gymnasium's registry, with the highest version if none was given. Empty for a factory or
        EnvPool."""
        name = self.id.rpartition(":")[2]
        is_factory = callable(getattr(self.module(), name, None))  # a user's class Pendulum is not Pendulum-v1
        if is_factory or self.is_object or self.id.startswith(ENVPOOL_PREFIX):
            return ""
        try:
            namespace, base, version = parse_env_id(name)
        except gym.error.Error:
            return ""
        full = get_env_id(namespace, base, find_highest_version(namespace, base) if version is None else version)
        return full if full in gym.registry else ""

    @property
    def is_atari(self) -> bool:
        return self._entry_point.startswith("ale_py.")

    @property
    def is_mujoco(self) -> bool:
        return self._entry_point.startswith("gymnasium.envs.mujoco")

    @property
    def local_spec(self) -> EnvSpec | None:
        """The id's registration, if the running script made it, so that another process would not know it."""
        is_known = ":" in self.id and not self.id.startswith("__main__:")
        if is_known or not self.registered or self._entry_point.startswith(_LIBRARY_PREFIXES):
            return None
        spec = copy.copy(gym.registry[self.registered])
        for name in "entry_point", "vector_entry_point":
            if isinstance(entry_point := getattr(spec, name), str):
                setattr(spec, name, find_object(entry_point, name) or entry_point)
        return spec

    def explain(self, error: Exception) -> str:
        """Says why the environment could not be made, and what to install if its simulator is missing."""
        for package, requirement in _GYMNASIUM_EXTRAS.items():
            if self._entry_point.startswith(package) and isinstance(error, gym.error.DependencyNotInstalled):
                return f'its simulator is not installed.\nInstall it with: pip install "{requirement}"'
        if self._entry_point.startswith("gymnasium_robotics.") and isinstance(error, AssertionError):
            return f'{summarize_error(error)}\nIt may need an older MuJoCo: pip install "mujoco<3.12"'
        return summarize_error(error) if not isinstance(error, gym.error.Error | ImportError) else str(error)

    @property
    def _entry_point(self) -> str:
        return str(gym.registry[self.registered].entry_point) if self.registered else ""
