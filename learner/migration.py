"""Reading the weights of format 1."""

import safetensors.torch
import torch
from torch import nn

from volery.common.storage import Readable
from volery.common.tensor_file import metadata_of
from volery.learner.batch import TensorDict
from volery.learner.networks.scaling import ContrastStretch, RewardScale, RunningNormalizer

WEIGHTS_FORMAT = 2
"""Of checkpoints, policy files and a run's initial weights."""


def read_weights(file: Readable, module: nn.Module) -> TensorDict:
    """Of a checkpoint, whose checksum is in the manifest."""
    return migrated(safetensors.torch.load(file.read_bytes()), int(metadata_of(file)["format"]), module)


def migrated(tensors: TensorDict, version: int, module: nn.Module) -> TensorDict:
    """Tensors with which `module` computes what it did when they were stored.

    Format 1 added 1e-8 to every variance, and scaled neither images nor rewards.
    """
    if version > 1:
        return tensors
    added: TensorDict = {}
    for name, part in module.named_modules(remove_duplicate=False):
        state: TensorDict = {}
        if isinstance(part, RunningNormalizer) and f"{name}.variance" in tensors:
            variance = tensors[f"{name}.variance"] + 1e-8
            state = {"variance": variance, "factor": variance.rsqrt()}
        elif isinstance(part, ContrastStretch):
            state = {"count": torch.ones_like(part.count), "darkest": torch.zeros(()), "brightest": torch.ones(())}
        elif isinstance(part, RewardScale):
            state = RewardScale().state_dict()
        added |= {f"{name}.{key}": value for key, value in state.items()}
    return tensors | added
