"""Prefetching batches to the learner's device, and sending their errors back to replay as priorities."""

from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from volery.common.errors import UserError
from volery.common.replay import INTERVENED, BatchGroup, BatchSource, ShardDirectory
from volery.common.roles import Waiting
from volery.common.spec import Array
from volery.learner.algorithm_config import AlgorithmConfig
from volery.learner.backend.hardware import with_torch_defaults
from volery.learner.batch import Batch
from volery.learner.device_memory import upload


def importance_weights(priorities: Array, exponent: float) -> Array:
    """Returns (N P(i)) ** -beta, divided by its maximum in each batch (Schaul et al., 2016).

    N and the total priority cancel, so `priorities`, [batches, B], may come from any mixture of shards.
    """
    weights: Array = (priorities.min(axis=1, keepdims=True) / priorities) ** exponent
    return weights.astype(np.float32)


class Prefetcher:
    """Fetches batch groups from a batch source ahead of their use, and hands out one batch at a time."""

    def __init__(
        self, source: BatchSource, config: AlgorithmConfig, device: torch.device, batches_per_fetch: int
    ) -> None:
        self.source = source
        self.mean_version: float | None = None
        """The mean update count of the weights that collected the latest batch group."""
        self.cursor: Array | None = None
        self.metrics: Mapping[str, float] = {}
        """These two are the latest batch group's."""
        self._config = config
        self._device = device
        self._batches_per_fetch = batches_per_fetch
        self._batches: deque[Batch] = deque()
        self._groups: deque[BatchGroup] = deque()
        self._errors: list[Tensor] = []

    def take(self, due: int, progress: float, shards: ShardDirectory) -> Batch | Waiting | None:
        """Returns the next of `due` batches, or None if that batch was lost.

        No batch is fetched before it is due, so each can contain the steps that made it due.
        """
        queued = len(self._batches)
        if queued < due and queued <= self._batches_per_fetch // 2:
            group = self.source.poll(min(self._batches_per_fetch, due - queued), shards)
            if isinstance(group, BatchGroup):
                self.cursor, self.metrics = group.cursor, group.metrics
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
            raise UserError(
                "algo.prioritized needs each sample's error, but this algorithm's Update has no errors.\n"
                "Return Update(errors=...) from one of its steps, or turn algo.prioritized off."
            )
        self._errors.append(errors.detach().clone())
        if len(self._errors) == len(self._groups[0].columns["priority"]):
            self._groups.popleft().update_priorities(torch.stack(self._errors).cpu().numpy())
            self._errors = []

    @with_torch_defaults
    def _unpack(self, group: BatchGroup, progress: float) -> None:
        columns, start = group.columns, self._config.importance_exponent
        self.mean_version = float(columns["version"].mean())
        unused = ("priority", "version", "demo_priority", "demo_version", INTERVENED)
        tensors = {name: upload(values, self._device) for name, values in columns.items() if name not in unused}
        if self._config.prioritized:
            weights = importance_weights(columns["priority"], start + (1 - start) * progress)
            tensors["weight"] = upload(weights, self._device)
            self._groups.append(group)
        else:
            tensors["weight"] = torch.ones_like(tensors["reward"])
        batches = zip(*(tensor.unbind() for tensor in tensors.values()), strict=True)
        self._batches += (Batch(dict(zip(tensors, batch, strict=True))) for batch in batches)
