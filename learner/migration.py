"""Reading the weights of format 1."""

from pathlib import Path

import safetensors
import torch
from torch import nn

from volery.learner.batch import Tree
from volery.learner.networks.scaling import Contrast, Normalizer, RewardScale

WEIGHTS_FORMAT = 2
"""Of checkpoints, policy files and a run's initial weights."""


def read_weights(path: Path, module: nn.Module) -> Tree:
    with safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
        return migrated(tensors, int(file.metadata()["format"]), module)


def migrated(tensors: Tree, version: int, module: nn.Module) -> Tree:
    """Tensors with which `module` computes what it did when they were stored.

    Format 1 added 1e-8 to every variance, and scaled neither images nor rewards.
    """
    if version > 1:
        return tensors
    added: Tree = {}
    for name, part in module.named_modules(remove_duplicate=False):
        state: Tree = {}
        if isinstance(part, Normalizer) and f"{name}.variance" in tensors:
            variance = tensors[f"{name}.variance"] + 1e-8
            state = {"variance": variance, "factor": variance.rsqrt()}
        elif isinstance(part, Contrast):
            state = {"count": torch.ones_like(part.count), "darkest": torch.zeros(()), "brightest": torch.ones(())}
        elif isinstance(part, RewardScale):
            state = RewardScale().state_dict()
        added |= {f"{name}.{key}": value for key, value in state.items()}
    return tensors | added
