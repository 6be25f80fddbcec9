"""What an algorithm is given to build its optimisers, target networks and schedules with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from volery.common.errors import UserError
from volery.learner.backend import hardware
from volery.learner.backend.optimizer import Adam, Optimizer, TargetNetwork
from volery.learner.backend.parameters import FlatParameters


@dataclass(frozen=True)
class TrainingProgress:
    updates: int = 0
    share: float = 0.0
    """Of all the run's updates."""


Schedule = Callable[[TrainingProgress], float]

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Backend:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.fuse = device.type == "cpu" and hardware.suits_cpu_kernels(dtype)
        self._optimized: set[Tensor] = set()
        self._flats: list[FlatParameters] = []
        self._scalars: list[tuple[Tensor, Schedule]] = []
        self._values: list[float] = []

    def place(self, module: ModuleT) -> ModuleT:
        """Networks are built on the CPU and then moved, so that a seed gives the same ones on every device."""
        return module.to(self.device)

    def optimizer(
        self, module: nn.Module, learning_rate: float | Schedule, epsilon: float = 1e-8, max_norm: float | None = None
    ) -> Optimizer:
        """A module without parameters gets one that does nothing."""
        if next(module.parameters(), None) is None:
            return Optimizer()
        if not self._optimized.isdisjoint(module.parameters()):  # it would move them out of the first one's buffer
            raise UserError("two optimisers were made for one parameter. Make one, and give it the sum of the losses.")
        self._optimized.update(module.parameters())
        self._flats.append(flat := FlatParameters(module, self.dtype, self.fuse))
        schedule = learning_rate if callable(learning_rate) else lambda _: learning_rate
        return Adam(flat, self.scalar(schedule), epsilon, max_norm)

    def target(self, module: nn.Module) -> TargetNetwork:
        target = TargetNetwork(module, self.dtype, self.fuse)
        self._flats.append(target.flat)
        return target

    def scalar(self, schedule: Schedule) -> Tensor:
        """A number that changes over the run. It lives on the device, as a captured graph would freeze a float."""
        self._values.append(schedule(TrainingProgress()))
        self._scalars.append((torch.tensor(self._values[-1], device=self.device), schedule))
        return self._scalars[-1][0]

    def advance(self, progress: TrainingProgress) -> None:
        for index, (scalar, schedule) in enumerate(self._scalars):
            if (value := schedule(progress)) != self._values[index]:
                self._values[index] = value
                scalar.fill_(value)

    def refresh(self) -> None:
        """Call after loading a state dict."""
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
    """From `start` to `end` over `steps`, and `end` from then on."""
    left = 1 - env_steps / steps if env_steps < steps else 0.0
    return end + left * (start - end)
