"""Running statistics that make learning independent of the units of observations, rewards and returns.

None of them adds an epsilon in the data's own units, which would swamp data that is small enough.
"""

import torch
from torch import Tensor, nn

from volery.learner.networks.layers import OutputLinear


class RunningNormalizer(nn.Module):
    """Standardises features by their running mean and variance, merged by batch in float64 (Chan et al., 1979)."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    factor: Tensor
    """1 over the standard deviation.

    Constant features are scaled to a joint norm of 1 instead. The zeros that pad a stack then show in them, without
    drowning out the other features.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        for name in "mean", "variance", "factor":
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64))

    def observe(self, x: Tensor) -> None:
        variance, mean = torch.var_mean(x.double(), dim=0, correction=0)
        self.count.add_(len(x))
        fraction = len(x) / self.count
        delta = mean - self.mean
        self.mean.add_(mean_shift := delta * fraction)
        self.variance.addcmul_(mean_shift, delta).lerp_(variance, fraction)
        is_constant = self.variance == 0
        size = (self.mean.square() * is_constant.sum()).where(is_constant, self.variance)
        self.factor.copy_(size.rsqrt().nan_to_num(posinf=0.0))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * self.factor).float().clamp(-10, 10)


class ContrastStretch(nn.Module):
    """Stretches images so that the darkest value seen so far is 0 and the brightest 1. Most images are unchanged."""

    count: Tensor
    darkest: Tensor
    brightest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("darkest", torch.ones(()))
        self.register_buffer("brightest", torch.zeros(()))

    def observe(self, images: Tensor) -> None:
        low, high = ((value.float() / _white(images)).clamp(0, 1) for value in (images.amin(), images.amax()))
        self.count.add_(len(images))
        self.darkest.copy_(self.darkest.minimum(low))
        self.brightest.copy_(self.brightest.maximum(high))

    def forward(self, images: Tensor) -> Tensor:
        span = self.brightest - self.darkest
        gain = 1 / span.where(span > 0, torch.ones_like(span))
        return torch.addcmul(-self.darkest * gain * (span > 0), images.float(), gain / _white(images))


def _white(images: Tensor) -> int:
    return 255 if images.dtype == torch.uint8 else 1


class RewardScale(nn.Module):
    """Divides rewards by their running root mean square. Zeros are left out of it, so a sparse reward becomes 1.

    Values are then learned in units of `scale`. When it changes, the built-in output layers of `critics` are rescaled
    so that they predict the same values as before (van Hasselt et al., 2016).
    """

    count: Tensor
    sum_of_squares: Tensor
    scale: Tensor

    def __init__(self, *critics: nn.Module, enabled: bool = True) -> None:
        super().__init__()
        self._enabled = enabled
        layers = [layer for critic in critics for layer in critic.modules() if isinstance(layer, OutputLinear)]
        self._outputs: list[Tensor] = [parameter for layer in layers for parameter in layer.parameters()]
        for name, value in ("count", 0), ("sum_of_squares", 0), ("scale", 1):
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))

    def forward(self, reward: Tensor) -> Tensor:
        """Updates the scale and returns the scaled rewards. Call it once for each batch, before the critics."""
        if self._enabled:
            self._observe(reward.double())
        return self.scaled(reward)

    def scaled(self, value: Tensor) -> Tensor:
        return (value / self.scale).float() if self._enabled else value

    def unscaled(self, value: Tensor, power: int = 1) -> Tensor:
        """Converts a value back to the reward's own units, for a metric. Use power=2 for a squared error."""
        return value.detach() * self.scale**power if self._enabled else value.detach()

    @torch.no_grad()
    def _observe(self, reward: Tensor) -> None:
        had_scale = self.count > 0
        self.count.add_((reward != 0).sum())
        self.sum_of_squares.add_(reward.dot(reward))
        scale = (self.sum_of_squares / self.count).sqrt().where(self.count > 0, self.scale)
        if self._outputs:
            torch._foreach_mul_(self._outputs, (self.scale.where(had_scale, scale) / scale).float())
        self.scale.copy_(scale)


class ReturnScale(nn.Module):
    """Converts between returns and a critic's standardised predictions, both [B, streams].

    The statistics do not depend on how steps were divided among actors. Until it has seen returns, every prediction
    converts to 0.
    """

    def __init__(self, streams: int, enabled: bool) -> None:
        super().__init__()
        self.statistics, self._enabled = RunningNormalizer(streams), enabled

    def observe(self, returns: Tensor) -> None:
        if self._enabled:
            self.statistics.observe(returns)

    def to_returns(self, predicted: Tensor) -> Tensor:
        statistics = self.statistics
        return (statistics.mean + predicted * statistics.variance.sqrt()).float() if self._enabled else predicted

    def to_predicted(self, returns: Tensor) -> Tensor:
        return ((returns - self.statistics.mean) * self.statistics.factor).float() if self._enabled else returns
