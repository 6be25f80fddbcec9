"""Starting an algorithm from weights that another run has trained."""

from torch import nn

from volery.learner.backend.optimizer import Optimizer
from volery.learner.backend.target import Target
from volery.learner.batch import Tree
from volery.learner.losses.returns import Returns
from volery.learner.networks.actions import ActionIndex, ActionScale

_OF_THIS_RUN = Optimizer, Target, ActionIndex, ActionScale, Returns
"""What follows from this run's environment and settings, or starts afresh."""


def transferable(module: nn.Module) -> Tree:
    kept = tuple(f"{name}." for name, part in module.named_modules() if isinstance(part, _OF_THIS_RUN))
    return {name: tensor for name, tensor in module.state_dict().items() if not name.startswith(kept)}


def misfit(needed: Tree, offered: Tree) -> str | None:
    """The first reason why `offered` cannot fill `needed`."""
    for name, tensor in needed.items():
        if name not in offered:
            return f"it has no {name}"
        if offered[name].shape != tensor.shape:
            return f"its {name} has the shape {tuple(offered[name].shape)}, and here it is {tuple(tensor.shape)}"
    return None


def adopt(algorithm: nn.Module, tensors: Tree) -> None:
    algorithm.load_state_dict(tensors, strict=False)
    for part in algorithm.modules():
        if isinstance(part, Target):
            part.follow(1.0)
