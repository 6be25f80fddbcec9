"""Columns of replay on the learner's device, and copying arrays to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from volery.common.spec import Array, ArraySpec
from volery.learner.backend.hardware import with_torch_defaults

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
"""Torch cannot index the wider unsigned types, so their bits are kept as signed ones."""


def upload(values: Array | Tensor, device: torch.device) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.require(values, requirements="W"))
    if device.type == "cuda" and tensor.is_cpu:
        # From pinned memory the copy is queued behind the updates in progress, and the host does not wait for it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.view(_SIGNED.get(tensor.dtype, tensor.dtype)).index_select(0, rows).view(tensor.dtype)


class TensorColumn:
    """A `volery.common.replay.Column` in a tensor."""

    @with_torch_defaults
    def __init__(self, field: ArraySpec, count: int, device: torch.device) -> None:
        self._dtype = getattr(torch, field.dtype)
        self._values = torch.empty((count, *field.shape), dtype=_SIGNED.get(self._dtype, self._dtype), device=device)
        self._values[-1] = 0

    def __setitem__(self, rows: slice | Array, values: Array | Tensor) -> None:
        at = rows if isinstance(rows, slice) else upload(rows, self._values.device)
        self._values[at] = upload(values, self._values.device).view(self._values.dtype)

    def take(self, rows: Array, axis: int = 0) -> Tensor:
        flat = rows.ravel()
        at = upload(np.where(flat < 0, len(self._values) - 1, flat), self._values.device)
        return self._values.index_select(0, at).view(self._dtype).view(*rows.shape, *self._values.shape[1:])


class TorchMemory:
    """A `volery.common.replay.DeviceMemory` for a torch device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def column(self, field: ArraySpec, count: int) -> TensorColumn:
        return TensorColumn(field, count, self.device)

    def merge(self, parts: Sequence[Any], order: Array) -> Any:
        if isinstance(parts[0], Tensor):
            return take_rows(torch.cat(list(parts)), upload(order, self.device))
        return np.concatenate(parts).take(order, 0)
