"""Starting an algorithm from weights that another run has trained."""

import math

import torch
from torch import nn

from volery.learner.backend.optimizer import Optimizer, TargetNetwork
from volery.learner.batch import TensorDict
from volery.learner.losses.td import CategoricalQValue
from volery.learner.networks.actions import ActionIndex, ActionScale
from volery.learner.networks.deterministic import DeterministicHead
from volery.learner.networks.distributions import DiagGaussian
from volery.learner.networks.gaussian import GaussianHead
from volery.learner.networks.layers import HiddenLinear
from volery.learner.networks.policy import Policy
from volery.learner.networks.q import NoisyLinear, QPolicy
from volery.learner.networks.stochastic import StochasticPolicy

_NOT_TRANSFERRED = Optimizer, TargetNetwork, ActionIndex, ActionScale
"""The modules whose state follows from the new run's environment and settings, or starts afresh."""
_MIN_STD = 0.2  # behaviour cloning leaves almost no noise, and a policy gradient learns only from what it tries


def transferable_weights(module: nn.Module) -> TensorDict:
    """Returns the part of the module's state dict that may come from another run."""
    skipped = tuple(
        f"{name}."
        for name, part in module.named_modules()
        if isinstance(part, _NOT_TRANSFERRED) or (isinstance(part, CategoricalQValue) and not part.follows_targets)
    )
    return {name: tensor for name, tensor in module.state_dict().items() if not name.startswith(skipped)}


def find_mismatch(needed: TensorDict, offered: TensorDict) -> str | None:
    """Returns the first reason why `offered` cannot fill `needed`, or None if it can."""
    for name, tensor in needed.items():
        if name not in offered:
            return f"it has no {name}"
        if offered[name].shape != tensor.shape:
            return f"its {name} has the shape {tuple(offered[name].shape)}, and here it is {tuple(tensor.shape)}"
    return None


@torch.no_grad()
def copy_policy(source: Policy, target: Policy, is_same_algorithm: bool) -> str | None:
    """Makes `target` take the deterministic actions of `source`. If that is impossible, returns the reason."""
    needed, offered = transferable_weights(target), source.state_dict()
    same_structure = type(source) is type(target) and not find_mismatch(needed, offered)
    if not same_structure:
        needed, offered = _acting_weights(target), _acting_weights(source)
    if reason := find_mismatch(needed, offered):
        return reason
    if unused := (_acting_weights(source).keys() - _acting_weights(target).keys()):
        return f"it has {min(unused)}, which this run's policy does not have"
    if type(source.encoder) is not type(target.encoder):
        return "only one of the two policies rescales its encoder's features"
    if not same_structure and isinstance(head := getattr(target, "head", None), GaussianHead):
        for parameter in head.layers.output.parameters():  # so that it explores equally in every state
            parameter.zero_()
    for name, tensor in needed.items():
        tensor.copy_(offered[name])
    if not is_same_algorithm and isinstance(actions := getattr(target, "actions", None), DiagGaussian):
        actions.log_std.clamp_(min=math.log(_MIN_STD))
    return None


def load_pretrained(algorithm: nn.Module, tensors: TensorDict) -> None:
    """Loads the tensors that `algorithm` has names for, and copies the online networks to their targets."""
    algorithm.load_state_dict(tensors, strict=False)
    for part in algorithm.modules():
        if isinstance(part, TargetNetwork):
            part.follow(1.0)


def _acting_weights(policy: Policy) -> TensorDict:
    """Returns views of the weights that decide the deterministic action, under names common to built-in policies."""
    head = getattr(policy, "head", None)
    parts: dict[str, nn.Module | None] = {"encoder": policy.encoder}
    if isinstance(policy, QPolicy):
        q = policy.network.head
        hidden = [
            _output_rows(layer.mean, q.advantage.sizes[0]) for layer in q.hidden if isinstance(layer, NoisyLinear)
        ]
        # If the action has several parts, a Q-network has one output for each combination of them.
        output = "output" if len(policy.actions.choices) == 1 else "output_for_each_combination"
        layers = dict(enumerate(hidden)) | {output: _output_rows(q.advantage.mean, q.outputs)}
        parts["norms"] = q.norms
    elif isinstance(policy, StochasticPolicy) or isinstance(head, GaussianHead | DeterministicHead):
        is_stochastic = isinstance(policy, StochasticPolicy)
        mlp = policy.get_submodule("head" if is_stochastic else "head.layers")
        actions: int = getattr(policy.actions, "outputs" if is_stochastic else "size")
        hidden = [_output_rows(layer) for layer in mlp.modules() if isinstance(layer, HiddenLinear)]
        layers = dict(enumerate(hidden)) | {"output": _output_rows(mlp.get_submodule("output"), actions)}
        parts["trunk"] = policy.get_submodule("trunk" if is_stochastic else "head.trunk")
        parts |= {"memory": getattr(policy, "memory", None), "norms": mlp.get_submodule("norms")}
    else:
        return transferable_weights(policy)
    weights = {f"layer.{name}.{key}": tensor for name, layer in layers.items() for key, tensor in layer.items()}
    return nn.ModuleDict({name: part for name, part in parts.items() if part is not None}).state_dict() | weights


def _output_rows(layer: nn.Module, count: int | None = None) -> TensorDict:
    """Returns the weights of a layer's first `count` outputs. The rest compute a value or a standard deviation."""
    return {name: tensor[:count] for name, tensor in layer.state_dict().items()}
