"""Volery: a distributed actor-learner training service for reinforcement learning.

The names in `__all__` are public. Every module is private.
"""

# ruff: noqa: E402
from volery.common.working_directory import restrict_imports_from_cwd

restrict_imports_from_cwd()

import importlib
from typing import TYPE_CHECKING, Any

from volery.common.errors import RunFailed, UserError

if TYPE_CHECKING:
    from volery.api import load_policy, resume, train
    from volery.extension import (
        ActionIndex,
        ActionScale,
        Algorithm,
        AlgorithmConfig,
        Backend,
        Batch,
        Encoder,
        Explore,
        Policy,
        RewardScale,
        Settings,
        Spec,
        Update,
    )

_RUNNING = ["load_policy", "resume", "train"]
__all__ = ["RunFailed", "UserError", "load_policy", "resume", "train"]
__all__ += ["ActionIndex", "ActionScale", "Algorithm", "AlgorithmConfig", "Backend", "Batch", "Encoder", "Explore"]
__all__ += ["Policy", "RewardScale", "Settings", "Spec", "Update"]


def __getattr__(name: str) -> Any:
    """Importing on first use keeps torch and Ray out of processes that need neither."""
    if name not in __all__:
        raise AttributeError(f"module 'volery' has no attribute {name!r}")
    return getattr(importlib.import_module("volery.api" if name in _RUNNING else "volery.extension"), name)
