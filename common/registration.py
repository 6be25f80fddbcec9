"""Registering Volery's own environments with Gymnasium, which is too slow to import for that alone."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_ENVS = {"Paint-v0": "volery.painting.env:PaintEnv"}
PATH_ARGUMENTS = {"Paint-v0": ("images",)}
"""For each, the arguments that name a file or a folder."""


def register_envs() -> None:
    """Registers them now if Gymnasium has been imported, and otherwise when it is."""
    if gymnasium := sys.modules.get("gymnasium"):
        _register(gymnasium)
    else:
        sys.meta_path.insert(0, _OnImport())


def _register(gymnasium: ModuleType) -> None:
    for name in _ENVS.keys() - gymnasium.registry.keys():
        gymnasium.register(name, _ENVS[name])


class _OnImport:
    """An import finder that lets the others find Gymnasium, and registers once its module has run."""

    _is_looking = False

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != "gymnasium" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_register(module: ModuleType) -> None:
                run(module)
                _register(module)

            spec.loader.exec_module = run_and_register  # type: ignore[method-assign]
        return spec
