"""Log-densities of actions."""

import math

from torch import Tensor
from torch.nn import functional

_CONSTANT = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(u) for u = mean + std * noise, [B, actions], and its log-density, [B].

    SAC's equation 21, with log(1 - tanh(u)^2) written as 2 (log 2 - u - softplus(-2u)), which cannot overflow.
    """
    u = mean.addcmul(log_std.exp(), noise)
    log_density = 2 * (u + functional.softplus(-2 * u)) - log_std - (0.5 * noise.square() + _CONSTANT)
    return u.tanh(), log_density.sum(dim=1)
