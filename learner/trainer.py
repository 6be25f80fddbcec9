"""The trainer, which runs an algorithm's updates and holds the state that is checkpointed, and its settings."""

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
from volery.common.spec import Array, Columns, Spec
from volery.common.storage import Readable
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.algorithms.base import Algorithm, Requirements
from volery.learner.backend import capture
from volery.learner.backend.backend import Backend, TrainingProgress
from volery.learner.backend.hardware import prepare_device, resolve_precision, torch_threads, with_torch_defaults
from volery.learner.backend.optimizer import TargetNetwork
from volery.learner.batch import Batch, TensorDict, Update
from volery.learner.health import HealthMeter
from volery.learner.migration import WEIGHTS_FORMAT, migrate_weights, read_weights
from volery.learner.networks.encoders import Encoder
from volery.learner.transfer import load_pretrained

MAX_TAPED_SIZE = 2e9
"""The largest update, in samples × parameters, that is captured on a CPU. A larger one is nearly all arithmetic, so a
tape would only use memory."""
_RNG_PREFIX, _CURSOR = "rng.", "replay/cursor"

logger = logging.getLogger(__name__)


def _validate_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name.lower()):
        raise ValueError("must be auto, cpu, cuda or cuda:N")
    return name.lower()


class LearnerConfig(ResourceConfig):
    """The settings under `--learner.`: the hardware that updates run on, and how they use it."""

    device: Annotated[str, AfterValidator(_validate_device)] = "auto"
    """The device that trains: auto, cpu, cuda or cuda:N. auto uses a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The precision of the hidden layers in training; master weights, outputs and losses stay fp32. auto uses bf16 if
    the hardware supports it and it suits the algorithm and the observations."""
    threads: Annotated[PositiveCount, Field(le=1024)] | None = None
    """CPU threads for updates. By default, half the cores, but at least 2 and at most 4. Where the actors and the
    learner take turns, all the cores, up to 8."""
    capture: bool = True
    """Speed up updates by recording one and replaying it: as CUDA graphs on a GPU, and on a CPU if the update is small
    and has no images. Your own algorithm or network is recorded only if its class sets capturable = True."""

    @model_validator(mode="after")
    def _check_gpus(self) -> Self:
        if self.gpus == 0 and self.device.startswith("cuda"):
            raise ValueError(f"learner.device is {self.device}, so learner.gpus cannot be 0")
        return self


def precision_for(name: str, device: torch.device, needs: Requirements) -> torch.dtype:
    return resolve_precision("fp32" if name == "auto" and needs.prefers_fp32 else name, device)


def _require_update(returned: object, returner: str) -> Update:
    if not isinstance(returned, Update):
        raise UserError(f"{returner} must return a volery.Update, but one returned {returned!r:.60}.")
    return returned


class Trainer:
    """Runs an algorithm's updates, and saves and restores its state.

    Random numbers come from torch's global generator, which the trainer seeds and checkpoints.
    """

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
        self.updates = self.prepared = 0
        self.cursor: Array | None = None
        """The `BatchGroup.cursor` of the latest update, which is checkpointed together with the weights."""
        self._preparation_updates = needs.preparation_updates
        self.execute: capture.Execute = capture.eager
        self.augment: Callable[[Batch], Batch] | None = None
        """A recording of the algorithm's augmentation, if there is one."""
        self.show_first_batch: Callable[[TensorDict, TensorDict], None] | None = None
        """If set, it is called with the first batch's observations before and after augmentation."""
        samples = config.samples_per_update
        is_small = not spec.images and samples * sum(map(torch.numel, self.algorithm.parameters())) <= MAX_TAPED_SIZE
        self._wants_capture = learner.capture and (device.type == "cuda" or is_small)
        self._has_images = bool(spec.images)
        self._auto_precision = learner.precision == "auto"
        self._period = needs.period
        self._metrics: TensorDict = {}
        self._health = HealthMeter(spec.action, device)
        self._unobserved_encoders: list[Encoder] | None = None
        """The encoders on which the algorithm never calls `observe`, so the trainer does. Set by the first update."""

    @property
    def is_prepared(self) -> bool:
        return self.prepared >= self._preparation_updates

    @with_torch_defaults
    def prepare(self) -> None:
        """Runs the next of the updates that come before any batch."""
        self._metrics |= _require_update(self.algorithm.prepare(self.prepared), "prepare").metrics
        self.prepared += 1

    @with_torch_defaults
    def update(self, batch: Batch, progress: float) -> Tensor | None:
        """Runs one update and returns each sample's error, which is valid until the next call.

        `progress` is the fraction of the run's updates that is done.
        """
        # Torch's idle threads spin, and would take the cores from those of the fused kernels.
        with torch_threads(1 if self.backend.has_fused_networks and not self._has_images else None):
            return self._update(batch, progress)

    def _update(self, batch: Batch, progress: float) -> Tensor | None:
        self._health.latest = batch.action, batch.reward
        unaugmented, batch = batch, (self.augment or self.algorithm.augmented)(batch)
        if self._unobserved_encoders is None:
            if self.show_first_batch:
                self.show_first_batch(unaugmented.obs, batch.obs)
            errors = self._first_update(batch, progress)
            self._capture_augmentation(unaugmented)
        else:
            self.backend.advance(TrainingProgress(self.updates, progress))
            errors = self._execute(batch)
        for encoder in self._unobserved_encoders or ():
            encoder.observe(batch.obs)
        return errors

    def metrics(self) -> dict[str, float]:
        values = (
            torch.stack([value.double().mean() for value in self._metrics.values()]).tolist() if self._metrics else []
        )
        return dict(zip(self._metrics, values, strict=True))

    def health(self) -> dict[str, float]:
        """Call it right after an update, while its batch is still valid."""
        return self._health.measure(self.algorithm)

    def policy_weights(self) -> Columns:
        """Raises FloatingPointError if a weight or metric is NaN or infinite, so that such weights are never used."""
        tensors = self._finite_cpu_copies(self.algorithm.policy.state_dict())
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    def require_finite_policy(self) -> None:
        """Raises like `policy_weights`, but reads only one number from the device."""
        weights = [x for x in self.algorithm.policy.state_dict().values() if x.is_floating_point() and x.numel()]
        if not torch.stack(torch._foreach_norm(weights)).sum().isfinite():
            self.policy_weights()

    def checkpoint(self) -> bytes:
        """Raises FloatingPointError, like `policy_weights`."""
        tensors = self._finite_cpu_copies(self._state()) | {"updates": torch.tensor(self.updates)}
        tensors |= {"prepared": torch.tensor(self.prepared)} if self._preparation_updates else {}
        tensors |= {} if self.cursor is None else {_CURSOR: torch.tensor(self.cursor)}
        return safetensors.torch.save(tensors, {"format": str(WEIGHTS_FORMAT)})

    @with_torch_defaults
    def load(self, file: Readable) -> None:
        tensors = read_weights(file, self.algorithm)
        self.updates = int(tensors.pop("updates"))
        self.prepared = int(tensors.pop("prepared")) if self._preparation_updates else 0
        self.cursor = tensors.pop(_CURSOR).numpy() if _CURSOR in tensors else None
        self._restore(tensors)

    @with_torch_defaults
    def start_from(self, weights: TensorDict, version: int) -> None:
        load_pretrained(self.algorithm, migrate_weights(weights, version, self.algorithm))
        self.backend.refresh()

    def _first_update(self, batch: Batch, progress: float) -> Tensor | None:
        """Runs this process's first update, after making the choices that need an example batch."""
        if self._auto_precision and self.algorithm.policy.encoder.blurs(batch.obs, self.backend.dtype):
            logger.info("learner: switching to fp32, because bf16 is too coarse for these unnormalised observations")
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
        in_targets = {part for module in modules if isinstance(module, TargetNetwork) for part in module.modules()}
        counts = {encoder: encoder.count_observed() for encoder in encoders if encoder not in in_targets}
        errors = self._execute(batch)
        self._unobserved_encoders = [
            encoder for encoder, count in counts.items() if 0 < count == encoder.count_observed()
        ]
        return errors

    def _capture(self, batch: Batch) -> None:
        networks = [part.network for part in self.algorithm.modules() if isinstance(part, Encoder)]
        for cls in (type(module) for module in (self.algorithm, *networks) if module is not None):
            if not vars(cls).get("capturable"):
                logger.info("the update runs eagerly, as %s does not set capturable = True", cls.__name__)
                return
        plans = [list(self.algorithm.plan(updates)) for updates in range(self._period)]
        self.execute = capture.capture(self.algorithm, plans, batch, self._snapshot, self._restore)

    def _capture_augmentation(self, batch: Batch) -> None:
        """A user's own `augmented` may use any operation, so it is never recorded."""
        augment, augmented = self.algorithm.policy.encoder.augment, self.algorithm.augmented
        is_ours = augmented.__module__.startswith("volery.") and augment.is_random and augment.is_capturable
        if is_ours and self.backend.device.type == "cuda" and self.execute is not capture.eager:
            try:
                self.augment = capture.CapturedAugmentation(augmented, batch)
            except RuntimeError as error:
                logger.warning("augmentation runs eagerly, as it cannot be captured: %s", error)

    def _execute(self, batch: Batch) -> Tensor | None:
        errors = None
        for update in self.execute(self.algorithm.plan(self.updates), batch):
            self._metrics |= _require_update(update, "each step that plan yields").metrics
            errors = errors if update.errors is None else update.errors
        self.updates += 1
        return errors

    def _state(self) -> TensorDict:
        rng_state = {_RNG_PREFIX + name: state for name, state in self.backend.rng_state().items()}
        return self.algorithm.state_dict() | rng_state

    def _snapshot(self) -> TensorDict:
        return {name: tensor.clone() for name, tensor in self._state().items()}

    def _restore(self, state: TensorDict) -> None:
        self.algorithm.load_state_dict(
            {name: value for name, value in state.items() if not name.startswith(_RNG_PREFIX)}
        )
        self.backend.refresh()
        self.backend.set_rng_state(
            {name[len(_RNG_PREFIX) :]: value for name, value in state.items() if name.startswith(_RNG_PREFIX)}
        )

    def _finite_cpu_copies(self, tensors: TensorDict) -> TensorDict:
        copies = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
        }
        non_finite = [name for name, value in self.metrics().items() if not math.isfinite(value)]
        # Zero times NaN or infinity is NaN. Checking that way is much faster than isfinite.
        if non_finite := non_finite or [name for name, tensor in copies.items() if (tensor * 0).sum().isnan()]:
            raise FloatingPointError(
                f"{non_finite[0]} is not finite after update {self.updates}. "
                "Lower the learning rates, and normalise very large rewards or observations."
            )
        return copies
