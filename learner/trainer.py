"""An algorithm in training: the learner's settings, one update after another, and the state that a checkpoint holds."""

import logging
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal, Self

import safetensors.torch
import torch
from pydantic import AfterValidator, Field, model_validator
from torch import Tensor

from volery.common.cluster import ResourceConfig
from volery.common.errors import UserError
from volery.common.settings import PositiveCount
from volery.common.spec import Columns, Spec
from volery.common.storage import Readable
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms.base import Algorithm, Requirements
from volery.learner.backend import capture
from volery.learner.backend.backend import Backend, TrainingProgress
from volery.learner.backend.hardware import prepare_device, resolve_precision, with_torch_defaults
from volery.learner.backend.optimizer import TargetNetwork
from volery.learner.batch import Batch, TensorDict, Update
from volery.learner.migration import WEIGHTS_FORMAT, migrate_weights, read_weights
from volery.learner.networks.encoders import Encoder
from volery.learner.transfer import adopt


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name.lower()):
        raise ValueError("must be auto, cpu, cuda or cuda:N")
    return name.lower()


class LearnerConfig(ResourceConfig):
    device: Annotated[str, AfterValidator(_device)] = "auto"
    """auto, cpu, cuda or cuda:N. auto takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the hidden layers; master weights, outputs and losses stay fp32. auto is bf16 on hardware that has it."""
    threads: Annotated[PositiveCount, Field(le=1024)] | None = None
    """CPU threads for updates. By default half the cores, at most 4."""
    capture: bool = True
    """Record each update once and replay it: on a GPU always, and on a CPU if it is small and has no images. Your own
    algorithm or network is recorded only if its class sets capturable = True."""

    @model_validator(mode="after")
    def _has_its_gpu(self) -> Self:
        if self.gpus == 0 and self.device.startswith("cuda"):
            raise ValueError(f"learner.device is {self.device}, so learner.gpus cannot be 0")
        return self


_RNG = "rng."
MAX_TAPED_SIZE = (
    5e8  # samples × parameters. A larger update is nearly all arithmetic, and a tape would only hold memory.
)

logger = logging.getLogger(__name__)


def precision_for(name: str, device: torch.device, needs: Requirements) -> torch.dtype:
    return resolve_precision("fp32" if name == "auto" and needs.prefers_fp32 else name, device)


class Trainer:
    """Draws from torch's global generator, which it seeds and checkpoints."""

    @with_torch_defaults
    def __init__(
        self, algorithm: type[Algorithm], config: AlgorithmConfig, spec: Spec, learner: LearnerConfig, seed: int
    ) -> None:
        device = prepare_device(learner.device)
        torch.manual_seed(seed)
        needs = algorithm.needs(config, spec)
        self._new_algorithm = partial(algorithm, config, spec)
        self.backend = Backend(device, precision_for(learner.precision, device, needs))
        self.algorithm = self._new_algorithm(self.backend)
        self.updates = 0
        self.execute: capture.Execute = capture.eager
        self.show_first_batch: Callable[[TensorDict, TensorDict], None] | None = None
        """Is given its observations before and after augmentation."""
        samples = config.samples_per_update
        is_small = not spec.images and samples * sum(map(torch.numel, self.algorithm.parameters())) <= MAX_TAPED_SIZE
        self._wants_capture = learner.capture and (device.type == "cuda" or is_small)
        self._chooses_precision = learner.precision == "auto"
        self._period = needs.period
        self._metrics: TensorDict = {}
        self._unobserved: list[Encoder] | None = None
        """The encoders whose statistics the algorithm does not update. The first update shows which."""

    @with_torch_defaults
    def update(self, batch: Batch, progress: float) -> Tensor | None:
        """`progress` is the share of the run's updates that is done. The errors given last until the next call."""
        stored, batch = batch, self.algorithm.augmented(batch)
        if self._unobserved is None:
            if self.show_first_batch:
                self.show_first_batch(stored.obs, batch.obs)
            errors = self._first_update(batch, progress)
        else:
            self.backend.advance(TrainingProgress(self.updates, progress))
            errors = self._execute(batch)
        for encoder in self._unobserved or ():
            encoder.observe(batch.obs)
        return errors

    def metrics(self) -> dict[str, float]:
        values = (
            torch.stack([value.double().mean() for value in self._metrics.values()]).tolist() if self._metrics else []
        )
        return dict(zip(self._metrics, values, strict=True))

    def policy_weights(self) -> Columns:
        """Raises FloatingPointError rather than let the result of a non-finite loss out."""
        return {name: tensor.numpy() for name, tensor in self._checked(self.algorithm.policy.state_dict()).items()}

    def checkpoint(self) -> bytes:
        """Raises FloatingPointError, like `policy_weights`."""
        tensors = self._checked(self._state()) | {"updates": torch.tensor(self.updates)}
        return safetensors.torch.save(tensors, {"format": str(WEIGHTS_FORMAT)})

    @with_torch_defaults
    def load(self, file: Readable) -> None:
        tensors = read_weights(file, self.algorithm)
        self.updates = int(tensors.pop("updates"))
        self._restore(tensors)

    @with_torch_defaults
    def start_from(self, weights: TensorDict, version: int) -> None:
        adopt(self.algorithm, migrate_weights(weights, version, self.algorithm))
        self.backend.refresh()

    def _first_update(self, batch: Batch, progress: float) -> Tensor | None:
        """Of this process. It settles what needs a batch to be seen first."""
        if self._chooses_precision and self.algorithm.policy.encoder.blurs(batch.obs, self.backend.dtype):
            logger.info("learner: in fp32 from here on, as bf16 cannot tell these raw observations apart")
            state, self.backend = self._snapshot(), Backend(self.backend.device, torch.float32)
            self.algorithm = self._new_algorithm(self.backend)
            self._restore(state)
        self.backend.advance(TrainingProgress(self.updates, progress))
        modules = list(self.algorithm.modules())
        encoders = [module for module in modules if isinstance(module, Encoder)]
        for encoder in encoders:
            if not encoder.count_observed():  # without statistics its features are all zero
                encoder.observe(batch.obs)
        if self._wants_capture:
            self._capture(batch)
        copies = {part for module in modules if isinstance(module, TargetNetwork) for part in module.modules()}
        counts = {encoder: encoder.count_observed() for encoder in encoders if encoder not in copies}
        errors = self._execute(batch)
        self._unobserved = [encoder for encoder, count in counts.items() if 0 < count == encoder.count_observed()]
        return errors

    def _capture(self, batch: Batch) -> None:
        networks = [part.network for part in self.algorithm.modules() if isinstance(part, Encoder)]
        for kind in (type(each) for each in (self.algorithm, *networks) if each is not None):
            if not vars(kind).get("capturable"):
                logger.info("the update runs eagerly, as %s does not set capturable = True", kind.__name__)
                return
        plans = [list(self.algorithm.plan(updates)) for updates in range(self._period)]
        self.execute = capture.capture(self.algorithm, plans, batch, self._snapshot, self._restore)

    def _execute(self, batch: Batch) -> Tensor | None:
        errors = None
        for update in self.execute(self.algorithm.plan(self.updates), batch):
            if not isinstance(update, Update):
                raise UserError(f"each step that plan yields must return a volery.Update, and not {update!r:.60}.")
            self._metrics |= update.metrics
            errors = errors if update.errors is None else update.errors
        self.updates += 1
        return errors

    def _state(self) -> TensorDict:
        return self.algorithm.state_dict() | {_RNG + name: state for name, state in self.backend.rng_state().items()}

    def _snapshot(self) -> TensorDict:
        return {name: tensor.clone() for name, tensor in self._state().items()}

    def _restore(self, state: TensorDict) -> None:
        self.algorithm.load_state_dict({name: value for name, value in state.items() if not name.startswith(_RNG)})
        self.backend.refresh()
        self.backend.set_rng_state({name[len(_RNG) :]: value for name, value in state.items() if name.startswith(_RNG)})

    def _checked(self, tensors: TensorDict) -> TensorDict:
        copies = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
        }
        bad = [name for name, value in self.metrics().items() if not math.isfinite(value)]
        # Zero times anything but a finite number is NaN. That is far quicker than isfinite.
        if bad := bad or [name for name, tensor in copies.items() if (tensor * 0).sum().isnan()]:
            raise FloatingPointError(
                f"{bad[0]} is not finite after update {self.updates}. "
                "Lower the learning rates, and normalise very large rewards or observations."
            )
        return copies
