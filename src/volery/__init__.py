"""Volery: a distributed actor-learner training service for reinforcement learning.

The names in `__all__` are public. Every module is private.
"""

# ruff: noqa: E402
import os
import sys

# Before any import of our own: on Windows, even a checkout's links to its root folders do not work.
if sys.platform == "win32":
    _USE_WSL = "Volery does not run on native Windows: use it inside WSL, which `wsl --install` sets up."
    _is_module = sys.argv[0] == "-m" and "volery" in sys.orig_argv
    if _is_module or os.path.basename(sys.argv[0]) in ("volery", "volery.exe"):  # noqa: PTH119
        print(f"error: {_USE_WSL}", file=sys.stderr)
        sys.exit(2)
    raise ImportError(_USE_WSL)

from volery.common.working_directory import restrict_imports_from_cwd

restrict_imports_from_cwd()

import importlib
from typing import TYPE_CHECKING, Any

from volery.common.errors import BufferFull, RunFailed, UserError
from volery.common.registration import register_envs

if TYPE_CHECKING:
    from volery.api import connect, evaluate, load_policy, load_translator, resume, train, translate
    from volery.extension import (
        ActionIndex,
        ActionScale,
        Algorithm,
        AlgorithmConfig,
        Backend,
        Batch,
        Count,
        Encoder,
        Explore,
        Metric,
        Policy,
        Requirements,
        RewardScale,
        Settings,
        Spec,
        UnsupportedSpace,
        Update,
        find_pictures,
        picture_size,
        read_picture,
        with_defaults,
        without_settings,
    )

register_envs()

_RUNNING = ["connect", "evaluate", "load_policy", "load_translator", "resume", "train", "translate"]
__all__ = ["RunFailed", "UserError", "evaluate", "load_policy", "load_translator", "resume", "train", "translate"]
__all__ += ["ActionIndex", "ActionScale", "Algorithm", "AlgorithmConfig", "Backend", "Batch", "Encoder", "Explore"]
__all__ += ["Metric", "Policy", "Requirements", "RewardScale", "Settings", "Spec", "UnsupportedSpace", "Update"]
__all__ += ["BufferFull", "connect"]
__all__ += ["Count", "find_pictures", "picture_size", "read_picture", "with_defaults", "without_settings"]


def __getattr__(name: str) -> Any:
    """Importing on first use keeps torch and Ray out of processes that need neither."""
    if name not in __all__:
        raise AttributeError(f"module 'volery' has no attribute {name!r}")
    return getattr(importlib.import_module("volery.api" if name in _RUNNING else "volery.extension"), name)
