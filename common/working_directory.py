"""Importing the user's modules from the working directory, and never Volery's dependencies.

This module is imported before any that a file there could shadow, so it delays its own imports until they are needed.
"""

import os
import sys
from importlib import machinery
from types import ModuleType

_user_named_modules: set[str] = set()
_dependencies: set[str] = set()

EXTRAS = {"ale_py": "atari", "envpool": "envpool", "imageio_ffmpeg": "video", "jinja2": "report", "minari": "minari"}
EXTRAS |= {"matplotlib": "report", "onnx": "onnx", "onnxruntime": "onnx", "onnxscript": "onnx"}
EXTRAS |= {
    "botocore": "s3",
    "gymnasium_robotics": "robotics",
    "mlflow": "mlflow",
    "optuna": "search",
    "scipy": "report",
    "wandb": "wandb",
}
"""For each optional module, the extra that installs it."""


class _UserModuleFinder(machinery.FileFinder):
    """Finds what Python's finder for the folder would, except for the standard library and Volery's dependencies."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        self.is_open = not is_in_run_folder(folder) or os.path.dirname(os.path.abspath(script or os.sep)) == folder
        """Whether imports from the folder are allowed. In a run folder they are not, until the user names a module
        there: the folder may come from anybody, and libraries try to import modules that are not installed."""

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        spec = super().find_spec(name, target)
        if spec is None or "." in name:
            return spec
        self.is_open |= name in _user_named_modules
        return spec if self.is_open and not self._is_library(name) else None

    def _is_library(self, name: str) -> bool:
        if name in sys.stdlib_module_names:
            return name not in _user_named_modules
        import pkgutil

        others = [entry for entry in sys.path if os.path.abspath(entry) != self._folder]
        finders = filter(None, map(pkgutil.get_importer, others))
        is_installed = any(not isinstance(each, _UserModuleFinder) and each.find_spec(name) for each in finders)
        return name in _dependency_modules() if is_installed else name in EXTRAS


def restrict_imports(folder: str) -> _UserModuleFinder:
    """Restricts imports from a folder, whoever put it on `sys.path`: Python does for -m and -c, and Ray for workers."""
    if not isinstance(finder := sys.path_importer_cache.get(folder), _UserModuleFinder):
        sys.path_importer_cache[folder] = finder = _UserModuleFinder(folder)
    return finder


def is_in_run_folder(path: str) -> bool:
    holds_run = all(os.path.isfile(os.path.join(path, name)) for name in ("manifest.json", "config.toml"))
    return holds_run or (os.path.dirname(path) != path and is_in_run_folder(os.path.dirname(path)))


def restrict_imports_from_cwd() -> None:
    try:  # noqa: SIM105
        restrict_imports(os.getcwd())
    except OSError:  # it has been deleted
        pass


def make_importable(folder: str, module: str) -> None:
    """Allows `module` to be imported from `folder`, even if it has the name of a standard module, such as `wave`."""
    _user_named_modules.add(module.partition(".")[0])
    finder = restrict_imports(folder)
    if (finder.find_spec(module.partition(".")[0]) or finder.is_open) and folder not in sys.path:
        sys.path.insert(0, folder)


def _dependency_modules() -> set[str]:
    """The modules of all direct and indirect dependencies, with extras. Needed only when two modules share a name."""
    if _dependencies:
        return _dependencies
    _dependencies.add("packaging")  # which the next lines import
    import contextlib
    from importlib import metadata

    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    queue, needed = [("volery", extra) for extra in {"mujoco", "render", *EXTRAS.values()}], set()
    while queue:
        if (wanted := queue.pop()) not in needed:
            needed.add(wanted)
            with contextlib.suppress(metadata.PackageNotFoundError):
                for each in map(Requirement, metadata.requires(wanted[0]) or ()):
                    if not each.marker or each.marker.evaluate({"extra": wanted[1]}):
                        queue += [(canonicalize_name(each.name), extra) for extra in each.extras or [""]]
    names = {name for name, _ in needed} - {"volery"}
    for module, packages in metadata.packages_distributions().items():
        if names.intersection(map(canonicalize_name, packages)):
            _dependencies.add(module)
    _dependencies.difference_update({"benchmarks", "docs", "examples", "scripts", "test", "tests", "tools"})  # generic
    return _dependencies
