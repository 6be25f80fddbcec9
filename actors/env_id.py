"""What an env id stands for: a Gymnasium id, `module:Id` or `module:factory`."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import gymnasium as gym
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from volery.actors.native_envs import ENVPOOL_PREFIX
from volery.common.errors import UserError
from volery.common.user_code import IMPORT_DIRECTORIES, import_module

_EXTRAS = {"gymnasium.envs.mujoco": "gymnasium[mujoco]", "gymnasium.envs.box2d": "gymnasium[box2d]"}


@dataclass(frozen=True)
class EnvId:
    id: str
    directory: Path

    def module(self) -> ModuleType | None:
        """The one that defines or registers it, imported."""
        name = self.id.rpartition(":")[0] or ("ale_py" if self.id.startswith("ALE/") else None)
        return import_module(name, self.id, self.directory) if name else None

    @property
    def modules(self) -> list[str]:
        """The names of that one, and of the one that a registered id's class is in."""
        named, entry_point = self.id.rpartition(":")[0], self._entry_point.rpartition(":")[0]
        return [name for name in (named, entry_point) if all(part.isidentifier() for part in name.split("."))]

    def chosen_directory(self) -> str | None:
        """The working directory that importing its code moved to, if any."""
        for name in self.modules:
            with contextlib.suppress(UserError):  # which making it will explain
                import_module(name, self.id, self.directory)
        return next((IMPORT_DIRECTORIES[name] for name in self.modules if name in IMPORT_DIRECTORIES), None)

    @property
    def registered(self) -> str:
        """Its id in Gymnasium's registry: without a version, the highest. Empty for a factory, or a pool."""
        name = self.id.rpartition(":")[2]
        is_own = callable(getattr(self.module(), name, None))  # a user's class Pendulum is not Pendulum-v1
        if is_own or self.id.startswith(ENVPOOL_PREFIX):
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
    def is_importable(self) -> bool:
        """Whether another process can find it, which it cannot if only the running script registered or defined it."""
        module = self.id.rpartition(":")[0]
        return module != "__main__" if module else self._entry_point.startswith(("gymnasium.", "ale_py."))

    def explain(self, error: Exception) -> str:
        """Why it could not be made."""
        for package, requirement in _EXTRAS.items():
            if self._entry_point.startswith(package) and isinstance(error, gym.error.DependencyNotInstalled):
                return f'its simulator is not installed.\nInstall it with: pip install "{requirement}"'
        return str(error)

    @property
    def _entry_point(self) -> str:
        return str(gym.registry[self.registered].entry_point) if self.registered else ""
