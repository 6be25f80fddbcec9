"""Counting the tensors that some code allocates, without using real memory for the large ones."""

import contextlib
import math
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from volery.common import machine

T = TypeVar("T")

META = torch.device("meta")
MAX_TENSORS = 10_000
_MAX_REAL_TENSOR_BYTES, _MAX_REAL_TOTAL_BYTES = 16 << 20, 128 << 20
_MIN_COPIES = 3  # of a network: its weights, and those that are sent and received or saved


class NetworkTooLarge(BaseException):
    """Counting was abandoned. It is no Exception, so that the code being counted does not catch it."""

    def __init__(self, counted_bytes: int, too_many_tensors: bool = False) -> None:
        self.counted_bytes, self.too_many_tensors = counted_bytes, too_many_tensors


class AllocationCounter(TorchDispatchMode):
    """Counts the bytes of the tensors that are allocated while it is active.

    Large tensors, and all that is computed from them, go to the meta device, where they have shapes but no data. Small
    ones stay real: the first arithmetic on that device takes seconds to import, and not all code works there.
    """

    def __init__(self, real_bytes: int | None = None) -> None:
        """With `real_bytes` every tensor is real, and TooLarge is raised before they would take more than that."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes = self.peak_bytes = self.total_bytes = 0
        self.used_meta = False
        self._real_bytes = real_bytes
        self._live: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call imports it, which takes a second

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if requested := _requested_bytes(op, args, kwargs):
            self._refuse_beyond_limit(requested)
            if self._real_bytes is None and (
                requested > _MAX_REAL_TENSOR_BYTES or self.live_bytes > _MAX_REAL_TOTAL_BYTES
            ):
                kwargs = kwargs | {"device": META}
        if any(tensor.is_meta for tensor in inputs) and _changes_only_values(op):
            return args[0] if op._schema.returns else None
        if len({tensor.is_meta for tensor in inputs}) > 1:
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(META), (args, kwargs))
        is_slow = op is torch.ops.aten.linalg_qr.default and len(args) == 1 and not kwargs and args[0].dim() == 2
        result = _shaped_like_qr(args[0]) if is_slow and self._real_bytes is None else op(*args, **kwargs)
        input_storages = {id(tensor.untyped_storage()) for tensor in inputs if tensor.layout == torch.strided}
        for output in tree_leaves(result):
            if isinstance(output, Tensor) and output.layout == torch.strided:
                self.used_meta |= output.is_meta
                if (key := id(storage := output.untyped_storage())) not in input_storages and key not in self._live:
                    self._add(storage)
        return result

    def _add(self, storage: torch.UntypedStorage) -> None:
        self._live.add(id(storage))
        weakref.finalize(storage, self._remove, id(storage), storage.nbytes()).atexit = False
        self.live_bytes += storage.nbytes()
        self.total_bytes += storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        self._refuse_beyond_limit(0)
        if len(self._live) > MAX_TENSORS:
            raise NetworkTooLarge(self.live_bytes, too_many_tensors=True)

    def _remove(self, key: int, size: int) -> None:
        self._live.discard(key)
        self.live_bytes -= size

    def _refuse_beyond_limit(self, more_bytes: int) -> None:
        if self._real_bytes is not None and self.live_bytes + more_bytes > self._real_bytes:
            raise NetworkTooLarge(_MIN_COPIES * (self.live_bytes + more_bytes))


def _changes_only_values(op: Any) -> bool:
    """Whether the op is in place, and so has nothing to do without data. Some, such as Adam's, have no meta kernel."""
    return op.overloadpacket.__name__.endswith("_") and op._schema.is_mutable and torch.Tag.inplace_view not in op.tags


def _shaped_like_qr(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Stands in for the QR decomposition of orthogonal initialisation, which would take most of the time."""
    rows, columns = matrix.shape
    return matrix.new_zeros(rows, min(rows, columns)), matrix.new_zeros(min(rows, columns), columns)


def _requested_bytes(op: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """The size of the tensor that a factory such as `empty`, `randn` or `eye` creates. Zero for other operations."""
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    if not any(argument.name == "device" for argument in op._schema.arguments):
        return 0
    shape: Any = (
        (named["n"], named.get("m", named["n"])) if op.overloadpacket is torch.ops.aten.eye else named.get("size")
    )
    return 0 if shape is None else int(math.prod(shape) * (named.get("dtype") or torch.float32).itemsize)


@contextlib.contextmanager
def counting(allocations: AllocationCounter) -> Iterator[AllocationCounter]:
    """Counts the allocations in the block, and restores the global random generators afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), allocations:
            yield allocations
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def dry_build(build: Callable[[], T], runs_users_code: bool) -> T:
    """Calls `build` only to get its shapes: large tensors are on the meta device.

    If that fails because the code needs their values, it is called again with real tensors, if they fit. The user's
    code always gets real tensors, as it may cache a module and reuse it in the real build.
    """
    allocations = AllocationCounter()
    try:
        if not runs_users_code:
            with counting(allocations):
                return build()
    except Exception:
        if not allocations.used_meta:
            raise
    limit = machine.process_memory_bytes() // _MIN_COPIES
    if allocations.peak_bytes > limit:
        raise NetworkTooLarge(_MIN_COPIES * allocations.peak_bytes)
    with counting(AllocationCounter(limit)):
        return build()
