"""Action distributions, for policies that are trained through an action's log-probability.

A *choice* is an action in the network's terms: unclipped and scaled to [-1, 1], or the index of each discrete part.
"""

import math

import torch
from torch import Tensor, nn

from volery.common.agent import Explore
from volery.common.spec import Spec
from volery.learner.networks.actions import MAX_ACTIONS, TOO_MANY_CHOICES, UnboundedActionScale, UnsupportedSpace
from volery.learner.networks.policy import gumbel_like, normal_like

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_MASKED_LOGIT = -1e9  # finite, so that p log p is 0 and not NaN for a masked action


class DiagGaussian(nn.Module):
    """A diagonal Gaussian with a learned standard deviation for each dimension, the same in every state."""

    def __init__(self, spec: Spec, std: float, tanh: bool = False) -> None:
        super().__init__()
        self._tanh = tanh
        self.outputs, self.scale = spec.action.size, UnboundedActionScale(spec)
        self.log_std = nn.Parameter(torch.full((self.outputs,), math.log(std)))

    def parameters_of(self, outputs: Tensor, allowed: Tensor | None) -> Tensor:
        return outputs.tanh() if self._tanh else outputs

    def choose(self, mean: Tensor, explore: Explore | None) -> Tensor:
        return mean.addcmul(self.log_std.exp(), normal_like(mean, explore)) if explore else mean

    def log_prob(self, mean: Tensor, choice: Tensor) -> Tensor:
        return -(0.5 * ((choice - mean) / self.log_std.exp()).square() + (self.log_std + _HALF_LOG_2PI)).sum(dim=1)

    def entropy(self, mean: Tensor) -> Tensor:
        """Returns the batch's mean entropy."""
        return (self.log_std + (0.5 + _HALF_LOG_2PI)).sum()

    def to_env(self, choice: Tensor) -> Tensor:
        return self.scale.to_env(choice)

    def to_choice(self, action: Tensor) -> Tensor:
        return self.scale.to_unit(action)


class MultiCategorical(nn.Module):
    """An independent categorical distribution for each part of a discrete action."""

    low: Tensor
    logit_indices: Tensor
    is_valid: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        action, choices = spec.action, torch.tensor(spec.action.choices)
        self.outputs = int(choices.sum())
        if self.outputs > MAX_ACTIONS:
            raise UnsupportedSpace(f"at most {MAX_ACTIONS:,} choices in all", spec.action_space, TOO_MANY_CHOICES)
        self._shape, self._dtype = action.shape, getattr(torch, action.dtype)
        slots = torch.arange(int(choices.max()))
        is_valid = slots < choices[:, None]  # [parts, max choices]
        self.register_buffer("is_valid", is_valid, persistent=False)
        self.register_buffer(
            "logit_indices", ((choices.cumsum(0) - choices)[:, None] + slots) * is_valid, persistent=False
        )
        self.register_buffer("low", torch.tensor(action.low, dtype=torch.float64).long(), persistent=False)

    def parameters_of(self, outputs: Tensor, allowed: Tensor | None) -> Tensor:
        """Returns log-probabilities: [B, parts, max choices]."""
        outputs = outputs if allowed is None else outputs.where(allowed, _MASKED_LOGIT)
        logits = outputs.index_select(1, self.logit_indices.flatten()).unflatten(1, self.logit_indices.shape)
        log_probs: Tensor = logits.where(self.is_valid, 2 * _MASKED_LOGIT).log_softmax(dim=2)
        return log_probs

    def choose(self, log_probs: Tensor, explore: Explore | None) -> Tensor:
        noise = gumbel_like(log_probs, explore) if explore else 0
        return (log_probs + noise).argmax(dim=2)

    def log_prob(self, log_probs: Tensor, choice: Tensor) -> Tensor:
        return log_probs.gather(2, choice[..., None]).sum(dim=(1, 2))

    def entropy(self, log_probs: Tensor) -> Tensor:
        return -(log_probs.exp() * log_probs).sum() / len(log_probs)

    def to_env(self, choice: Tensor) -> Tensor:
        return (self.low + choice).to(self._dtype).reshape(-1, *self._shape)

    def to_choice(self, action: Tensor) -> Tensor:
        return action.reshape(len(action), -1).long() - self.low
