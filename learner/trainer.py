"""An algorithm in training: one update after another, and the state that a checkpoint holds."""

import math
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from volery.common.errors import UserError
from volery.common.files import write_atomically
from volery.common.spec import Columns, Spec
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms.base import Algorithm, Needs
from volery.learner.backend import capture
from volery.learner.backend.backend import Backend, Progress
from volery.learner.backend.hardware import resolve_device, resolve_precision
from volery.learner.batch import Batch, Tree, Update
from volery.learner.config import LearnerConfig
from volery.learner.transfer import adopt

_RNG = "rng."
_MOST_TAPED = 5e8  # samples × parameters. A larger update is nearly all arithmetic, and a tape would only hold memory.


def _precision(name: str, device: torch.device, needs: Needs, spec: Spec) -> torch.dtype:
    """A round's probabilities are compared with the actors' fp32 ones, and its small networks gain nothing by bf16."""
    return resolve_precision("fp32" if name == "auto" and needs.round_steps and not spec.images else name, device)


class Trainer:
    """Draws from torch's global generator, which it seeds and checkpoints."""

    def __init__(
        self, algorithm: type[Algorithm], config: AlgorithmConfig, spec: Spec, learner: LearnerConfig, seed: int
    ) -> None:
        device = resolve_device(learner.device)
        if device.index is not None:
            torch.cuda.set_device(device)
        torch.manual_seed(seed)
        needs = algorithm.needs(config, spec)
        self.backend = Backend(device, _precision(learner.precision, device, needs, spec))
        self.algorithm = algorithm(config, spec, self.backend)
        self.updates = 0
        self.execute: capture.Execute = capture.eager
        self.show_first_batch: Callable[[Tree, Tree], None] | None = None
        """Is given its observations before and after augmentation."""
        samples = needs.round_steps or config.batch_size
        is_small = not spec.images and samples * sum(map(torch.numel, self.algorithm.parameters())) <= _MOST_TAPED
        self._wants_capture = learner.capture and (device.type == "cuda" or is_small)
        self._period = needs.period
        self._metrics: Tree = {}

    def update(self, batch: Batch, progress: float) -> Tensor | None:
        """`progress` is the share of the run's updates that is done. The errors given last until the next call."""
        self.backend.advance(Progress(self.updates, progress))
        stored, batch = batch, self.algorithm.augmented(batch)
        if self.show_first_batch:
            self.show_first_batch(stored.obs, batch.obs)
            self.show_first_batch = None
        if self._wants_capture:
            self._wants_capture = False
            plans = [list(self.algorithm.plan(updates)) for updates in range(self._period)]
            self.execute = capture.capture(self.algorithm, plans, batch, self._snapshot, self._restore)
        errors = None
        for update in self.execute(self.algorithm.plan(self.updates), batch):
            if not isinstance(update, Update):
                raise UserError(f"each step that plan yields must return a volery.Update, and not {update!r:.60}.")
            self._metrics |= update.metrics
            errors = errors if update.errors is None else update.errors
        self.updates += 1
        return errors

    def metrics(self) -> dict[str, float]:
        values = (
            torch.stack([value.float().mean() for value in self._metrics.values()]).tolist() if self._metrics else []
        )
        return dict(zip(self._metrics, values, strict=True))

    def policy_weights(self) -> Columns:
        """Raises FloatingPointError rather than let the result of a non-finite loss out."""
        return {name: tensor.numpy() for name, tensor in self._checked(self.algorithm.policy.state_dict()).items()}

    def save(self, path: Path) -> None:
        """Raises FloatingPointError, like `policy_weights`."""
        tensors = self._checked(self._state()) | {"updates": torch.tensor(self.updates)}
        write_atomically(path, safetensors.torch.save(tensors, {"format": "1"}))

    def load(self, path: Path) -> None:
        tensors = safetensors.torch.load_file(path)
        self.updates = int(tensors.pop("updates"))
        self._restore(tensors)

    def start_from(self, path: Path) -> None:
        adopt(self.algorithm, safetensors.torch.load_file(path))
        self.backend.refresh()

    def _state(self) -> Tree:
        return self.algorithm.state_dict() | {_RNG + name: state for name, state in self.backend.rng_state().items()}

    def _snapshot(self) -> Tree:
        return {name: tensor.clone() for name, tensor in self._state().items()}

    def _restore(self, state: Tree) -> None:
        self.algorithm.load_state_dict({name: value for name, value in state.items() if not name.startswith(_RNG)})
        self.backend.refresh()
        self.backend.set_rng_state({name[len(_RNG) :]: value for name, value in state.items() if name.startswith(_RNG)})

    def _checked(self, tensors: Tree) -> Tree:
        copies = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
        }
        bad = [name for name, value in self.metrics().items() if not math.isfinite(value)]
        # Zero times anything but a finite number is NaN. That is far quicker than isfinite.
        if bad := bad or [name for name, tensor in copies.items() if (tensor * 0).sum().isnan()]:
            raise FloatingPointError(
                f"{bad[0]} is not finite after update {self.updates}. "
                "Lower the learning rates, or scale down very large rewards or observations."
            )
        return copies
