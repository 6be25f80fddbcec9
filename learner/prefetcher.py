"""Batches on the learner's device, fetched a block ahead, and their errors on the way back."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from volery.common.errors import UserError
from volery.common.replay import BatchGroup, BatchSource, ShardDirectory
from volery.common.roles import Waiting
from volery.common.spec import Array
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.backend.hardware import with_torch_defaults
from volery.learner.batch import Batch


def importance_weights(priorities: Array, exponent: float) -> Array:
    """(N P(i)) ** -beta over its largest in each batch (Schaul et al., 2016), in which N and the total mass cancel.

    priorities: [batches, B], from any mixture of shards.
    """
    weights: Array = (priorities.min(axis=1, keepdims=True) / priorities) ** exponent
    return weights.astype(np.float32)


class Prefetcher:
    def __init__(
        self, source: BatchSource, config: AlgorithmConfig, device: torch.device, batches_per_fetch: int
    ) -> None:
        self.source = source
        self.mean_version: float | None = None
        """The updates in the weights that took the steps of the latest block."""
        self._config = config
        self._device = device
        self._batches_per_fetch = batches_per_fetch
        self._batches: deque[Batch] = deque()
        self._groups: deque[BatchGroup] = deque()
        self._errors: list[Tensor] = []

    def take(self, due: int, progress: float, shards: ShardDirectory) -> Batch | Waiting | None:
        """The next of `due` batches. None is fetched before it is due, so each can hold the steps that paid for it.

        None stands for one that was lost.
        """
        queued = len(self._batches)
        if queued < due and queued <= self._batches_per_fetch // 2:
            group = self.source.poll(min(self._batches_per_fetch, due - queued), shards)
            if isinstance(group, BatchGroup):
                if not group.columns:
                    return None
                self._unpack(group, progress)
            elif not queued:
                return group
        return self._batches.popleft()

    def update_priorities(self, errors: Tensor | None) -> None:
        """Call once for each batch taken."""
        if not self._config.prioritized:
            return
        if errors is None:
            raise UserError("algo.prioritized needs each sample's error, and this algorithm's Update has no errors.")
        self._errors.append(errors.detach().clone())
        if len(self._errors) == len(self._groups[0].columns["priority"]):
            self._groups.popleft().update_priorities(torch.stack(self._errors).cpu().numpy())
            self._errors = []

    @with_torch_defaults
    def _unpack(self, group: BatchGroup, progress: float) -> None:
        start = self._config.importance_exponent
        weights = importance_weights(group.columns["priority"], start + (1 - start) * progress)
        self.mean_version = float(group.columns["version"].mean())
        unused = ("priority", "version", "demo_priority", "demo_version")
        arrays = {name: array for name, array in group.columns.items() if name not in unused} | {"weight": weights}
        columns = [self._upload(array).unbind() for array in arrays.values()]
        self._batches += (Batch(dict(zip(arrays, batch, strict=True))) for batch in zip(*columns, strict=True))
        if self._config.prioritized:
            self._groups.append(group)

    def _upload(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        # From pinned memory the copy is queued behind the updates in progress, and the host does not wait for it.
        return tensor.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else tensor
