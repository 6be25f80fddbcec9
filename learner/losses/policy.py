"""Advantages, policy-gradient losses and log-densities of actions."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_SQUASHED_LOG_CONSTANT = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


def discounted_sums(terms: Tensor, factors: Tensor) -> Tensor:
    """Returns s[t] = terms[t] + factors[t] * s[t + 1], along the first of two axes. Each pass doubles the steps
    summed."""
    for shift in (2**power for power in range((len(terms) - 1).bit_length())):
        next_terms, next_factors = (functional.pad(x[shift:], (0, 0, 0, shift)) for x in (terms, factors))
        terms, factors = terms.addcmul(factors, next_terms), factors * next_factors
    return terms


def generalized_advantages(
    reward: Tensor, discount: Tensor, value: Tensor, next_value: Tensor, continues: Tensor, gae_lambda: float
) -> Tensor:
    """GAE (Schulman et al., 2016, equation 16).

    `continues` is [T], and false where the trace is cut. The other tensors are [T, streams]. A terminal step has a
    discount of zero. A time limit or the end of a rollout only cuts the trace, so the value is bootstrapped there.
    """
    return discounted_sums(reward + discount * next_value - value, gae_lambda * discount * continues[:, None])


def vtrace(
    reward: Tensor,
    discount: Tensor,
    value: Tensor,
    next_value: Tensor,
    continues: Tensor,
    rho: Tensor,
    c: Tensor,
    trace_lambda: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace's value targets v (Espeholt et al., 2018, equation 1 and remark 2), and the policy's advantages.

    `rho` and `c` are the capped importance weights, [T]. The rest is as in `generalized_advantages`: where the trace is
    cut, `next_value` stands for both V and v of the next step. With weights of 1, the advantages are GAE's.
    """
    error, carry = reward + discount * next_value - value, trace_lambda * discount * continues[:, None]
    correction = discounted_sums(rho[:, None] * error, c[:, None] * carry)  # v - V
    next_correction = functional.pad(correction[1:], (0, 0, 0, 1))
    return value + correction, rho[:, None] * (error + carry * next_correction)


def standardized(advantage: Tensor) -> Tensor:
    std, mean = torch.std_mean(advantage, correction=0)
    return (advantage - mean) / std.clamp(min=1e-30)


def clipped_objective(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """The negative of PPO's equation 7, for each sample."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float | None) -> Tensor:
    """Returns half the squared error. With `clip`, moving further than that from the old value does not lower it."""
    error = (value - target).square()
    if clip is not None:
        error = error.maximum((old_value + (value - old_value).clamp(-clip, clip) - target).square())
    return error / 2


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(u) for u = mean + std * noise, [B, actions], and its log-density, [B].

    SAC's equation 21, with log(1 - tanh(u)^2) written as 2 (log 2 - u - softplus(-2u)), which cannot overflow.
    """
    u = mean.addcmul(log_std.exp(), noise)
    log_density = 2 * (u + functional.softplus(-2 * u)) - log_std - (0.5 * noise.square() + _SQUASHED_LOG_CONSTANT)
    return u.tanh(), log_density.sum(dim=1)
