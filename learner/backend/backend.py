"""The backend, with which an algorithm builds its optimisers, target networks and schedules."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from volery.common.errors import UserError
from volery.learner.backend import hardware
from volery.learner.backend.optimizer import USUAL_BETAS, Adam, Optimizer, TargetNetwork
from volery.learner.backend.parameters import FlatParameters


@dataclass(frozen=True)
class TrainingProgress:
    """How far training has come. It is the argument of a schedule."""

    updates: int = 0
    share: float = 0.0
    """The fraction of the run's updates that is done, from 0 to 1."""


Schedule = Callable[[TrainingProgress], float]

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Backend:
    """Builds an algorithm's optimisers, target networks and scheduled values, for the learner's device and
    precision."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.fuse = device.type == "cpu" and hardware.suits_cpu_kernels(dtype)
        self._optimized: set[Tensor] = set()
        self._flats: list[FlatParameters] = []
        self._scalars: list[tuple[Tensor, Schedule]] = []
        self._values: list[float] = []

    @property
    def has_fused_networks(self) -> bool:
        return any(flat.fused for flat in self._flats)

    def place(self, module: ModuleT) -> ModuleT:
        """Moves a network to the device. Build it on the CPU, so that a seed means the same weights on every device."""
        return module.to(self.device)

    def optimizer(
        self,
        module: nn.Module,
        learning_rate: float | Schedule | Tensor,
        epsilon: float = 1e-8,
        max_norm: float | None = None,
        betas: tuple[float, float] = USUAL_BETAS,
    ) -> Optimizer:
        """Returns Adam for the module's parameters, or an optimiser that does nothing if it has none."""
        if next(module.parameters(), None) is None:
            return Optimizer()
        if not self._optimized.isdisjoint(module.parameters()):  # they can lie in only one flat buffer
            raise UserError("two optimisers share a parameter. Make only one, and give it the sum of the losses.")
        self._optimized.update(module.parameters())
        self._flats.append(flat := FlatParameters(module, self.dtype, self.fuse))
        if isinstance(rate := learning_rate, Tensor):
            return Adam(flat, rate, epsilon, max_norm, betas)
        return Adam(flat, self.scalar(rate if callable(rate) else lambda _: rate), epsilon, max_norm, betas)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which torch's own layers compute in the learner's precision, and not in fp32."""
        if self.dtype == torch.float32 or self.device.type == "meta":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)  # a CUDA graph forbids the cache

    def target(self, module: nn.Module) -> TargetNetwork:
        """Returns a frozen copy of the module, which `follow(tau)` moves towards it."""
        target = TargetNetwork(module, self.dtype, self.fuse)
        self._flats.append(target.flat)
        return target

    def scalar(self, schedule: Schedule) -> Tensor:
        """Returns a tensor that follows the schedule. It is on the device, as a captured graph would freeze a float."""
        self._values.append(schedule(TrainingProgress()))
        self._scalars.append((torch.tensor(self._values[-1], device=self.device), schedule))
        return self._scalars[-1][0]

    def advance(self, progress: TrainingProgress) -> None:
        """Sets every scheduled tensor to its value at this point of the run."""
        for index, (scalar, schedule) in enumerate(self._scalars):
            if (value := schedule(progress)) != self._values[index]:
                self._values[index] = value
                scalar.fill_(value)

    def refresh(self) -> None:
        """Updates the low-precision copies of the weights. Call it after loading a state dict."""
        for flat in self._flats:
            flat.refresh()

    def rng_state(self) -> dict[str, Tensor]:
        state = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(self.device)
        return state

    def set_rng_state(self, state: dict[str, Tensor]) -> None:
        torch.set_rng_state(state["cpu"])
        if self.device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self.device)


def linear_schedule(start: float, end: float, steps: int, env_steps: float) -> float:
    """Returns a value that moves from `start` to `end` over `steps`, and then stays at `end`."""
    remaining = 1 - env_steps / steps if env_steps < steps else 0.0
    return end + remaining * (start - end)
