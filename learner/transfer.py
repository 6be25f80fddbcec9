"""Starting an algorithm from weights that another run has trained."""

import math

import torch
from torch import nn

from volery.learner.backend.optimizer import Optimizer, TargetNetwork
from volery.learner.batch import TensorDict
from volery.learner.losses.td import CategoricalValue
from volery.learner.networks.actions import ActionIndex, ActionScale
from volery.learner.networks.deterministic import DeterministicHead
from volery.learner.networks.distributions import DiagGaussian
from volery.learner.networks.gaussian import GaussianHead
from volery.learner.networks.layers import HiddenLinear
from volery.learner.networks.policy import Policy
from volery.learner.networks.q import NoisyLinear, QPolicy
from volery.learner.networks.stochastic import StochasticPolicy

_OF_THIS_RUN = Optimizer, TargetNetwork, ActionIndex, ActionScale
"""What follows from this run's environment and settings, or starts afresh."""
_LEAST_STD = 0.2  # cloning leaves almost none, and a policy gradient learns only from what it tries


def transferable(module: nn.Module) -> TensorDict:
    kept = tuple(
        f"{name}."
        for name, part in module.named_modules()
        if isinstance(part, _OF_THIS_RUN) or (isinstance(part, CategoricalValue) and not part.follows_targets)
    )
    return {name: tensor for name, tensor in module.state_dict().items() if not name.startswith(kept)}


def misfit(needed: TensorDict, offered: TensorDict) -> str | None:
    """The first reason why `offered` cannot fill `needed`."""
    for name, tensor in needed.items():
        if name not in offered:
            return f"it has no {name}"
        if offered[name].shape != tensor.shape:
            return f"its {name} has the shape {tuple(offered[name].shape)}, and here it is {tuple(tensor.shape)}"
    return None


@torch.no_grad()
def copy_policy(source: Policy, target: Policy, is_same_algorithm: bool) -> str | None:
    """Make `target` take the deterministic actions of `source`, or give the reason why it cannot."""
    needed, offered = transferable(target), source.state_dict()
    is_alike = type(source) is type(target) and not misfit(needed, offered)
    if not is_alike:
        needed, offered = _acting_weights(target), _acting_weights(source)
    if reason := misfit(needed, offered):
        return reason
    if unused := (_acting_weights(source).keys() - _acting_weights(target).keys()):
        return f"it has a {min(unused)}, for which this policy has no place"
    if type(source.encoder) is not type(target.encoder):
        return "only one of the two rescales its encoder's features"
    if not is_alike and isinstance(head := getattr(target, "head", None), GaussianHead):
        for parameter in head.layers.output.parameters():  # so that it explores alike in every state
            parameter.zero_()
    for name, tensor in needed.items():
        tensor.copy_(offered[name])
    if not is_same_algorithm and isinstance(actions := getattr(target, "actions", None), DiagGaussian):
        actions.log_std.clamp_(min=math.log(_LEAST_STD))
    return None


def adopt(algorithm: nn.Module, tensors: TensorDict) -> None:
    algorithm.load_state_dict(tensors, strict=False)
    for part in algorithm.modules():
        if isinstance(part, TargetNetwork):
            part.follow(1.0)


def _acting_weights(policy: Policy) -> TensorDict:
    """Views of what its deterministic action depends on, by names that the built-in policies share."""
    head = getattr(policy, "head", None)
    parts: dict[str, nn.Module | None] = {"encoder": policy.encoder}
    if isinstance(policy, QPolicy):
        q = policy.network.head
        hidden = [_rows(layer.mean, q.advantage.sizes[0]) for layer in q.hidden if isinstance(layer, NoisyLinear)]
        # The numbers of a Q-network's outputs stand for combinations, if the action has several parts.
        output = "output" if len(policy.actions.choices) == 1 else "output_for_each_combination"
        layers = dict(enumerate(hidden)) | {output: _rows(q.advantage.mean, q.outputs)}
        parts["norms"] = q.norms
    elif isinstance(policy, StochasticPolicy) or isinstance(head, GaussianHead | DeterministicHead):
        is_stochastic = isinstance(policy, StochasticPolicy)
        mlp = policy.get_submodule("head" if is_stochastic else "head.layers")
        actions: int = getattr(policy.actions, "outputs" if is_stochastic else "size")
        hidden = [_rows(layer) for layer in mlp.modules() if isinstance(layer, HiddenLinear)]
        layers = dict(enumerate(hidden)) | {"output": _rows(mlp.get_submodule("output"), actions)}
        parts["trunk"] = policy.get_submodule("trunk" if is_stochastic else "head.trunk")
        parts |= {"memory": getattr(policy, "memory", None), "norms": mlp.get_submodule("norms")}
    else:
        return transferable(policy)
    found = {f"layer.{name}.{key}": tensor for name, layer in layers.items() for key, tensor in layer.items()}
    return nn.ModuleDict({name: part for name, part in parts.items() if part is not None}).state_dict() | found


def _rows(layer: nn.Module, count: int | None = None) -> TensorDict:
    """The first of a layer's outputs. The others are a value, or a standard deviation."""
    return {name: tensor[:count] for name, tensor in layer.state_dict().items()}
