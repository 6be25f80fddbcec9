"""Reading stored weights, and converting those of older formats."""

import re

import safetensors.torch
import torch
from torch import nn

from volery.common.storage import Readable
from volery.common.tensor_file import read_metadata
from volery.learner.batch import TensorDict
from volery.learner.networks.scaling import ContrastStretch, RewardScale, RunningNormalizer

WEIGHTS_FORMAT = 2
"""The format of checkpoints, policy files and a run's initial weights."""


def read_weights(file: Readable, module: nn.Module) -> TensorDict:
    """Reads a checkpoint's weights for `module`. It verifies no checksum, as a checkpoint's is in the manifest."""
    return migrate_weights(safetensors.torch.load(file.read_bytes()), int(read_metadata(file)["format"]), module)


def migrate_weights(tensors: TensorDict, version: int, module: nn.Module) -> TensorDict:
    """Converts tensors of the format `version`, so that `module` computes what it did when they were stored.

    Format 1 added 1e-8 to every variance, scaled neither images nor rewards, and called `raw_log_std` `spread`.
    """
    if any(name.endswith("spread") for name in tensors):  # actors come here with every new version of the weights
        renamed = _renamed_since_format_1(module)
        tensors = {renamed.get(name, name): tensor for name, tensor in tensors.items()}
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


def _renamed_since_format_1(module: nn.Module) -> dict[str, str]:
    """Maps old names to current ones: `GaussianHead.raw_log_std`, and Adam's moments for it.

    It starts from the module's names, so that a user's own parameter called `spread` is left alone.
    """
    current = module.state_dict().keys()
    old_names = {re.sub(r"(?<=[./])raw_log_std$", "spread", name): name for name in current}
    return {old: new for old, new in old_names.items() if old not in current}
