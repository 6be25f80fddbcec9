"""Capture on a CPU: the kernels that a step called, as a flat list of calls that write into the same tensors again."""

import contextlib
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from volery.learner.backend.numpy_calls import numpy_calls

T = TypeVar("T")
aten = torch.ops.aten

_TAKEN_FROM_OUT = ("dtype", "layout", "device", "pin_memory")
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
_ALSO_IN_TORCH = {*_ARITHMETIC, aten.pow.Tensor_Scalar, aten.index_select.default}
_ALSO_IN_TORCH |= {op.default for op in (aten.exp, aten.tanh, aten.sigmoid, aten.neg, aten.minimum, aten.addcmul)}
_ALSO_IN_TORCH |= {op.default for op in (aten.cat, aten.mm, aten.addmm, aten.clamp)} | {aten.where.self}
"""The operations that `torch` also has as functions with the same arguments, which are faster to call."""


class TapeRecorder:
    """The `Recorder` for CPUs, which records each step on a `Tape`."""

    name = "a list of CPU kernel calls"
    tolerance = 0.0
    runs_while_recording = True
    warming_up = strict = staticmethod(contextlib.nullcontext)

    def record(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        with (tape := Tape()):
            return tape.replay, function()


def call_and_record(kernel: Callable[..., object], *arguments: Any) -> None:
    """Calls a kernel that works in place on NumPy views of tensors, and adds the call to the tape if one is
    recording."""
    kernel(*arguments)
    if isinstance(tape := _get_current_dispatch_mode(), Tape):
        tape.calls.append(partial(kernel, *arguments))


class Tape(TorchDispatchMode):
    """Records the operations that run below modules and autograd. It keeps every tensor, so no view is rebuilt."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], Any]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call imports dynamo, which takes a second

    @np.errstate(all="ignore")  # as torch does
    def replay(self) -> None:
        with torch._C._InferenceMode(True):  # torch.inference_mode costs as much as several calls
            for call in self.calls:
                call()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if reads_values(op, args):
            raise RuntimeError(f"{op} makes a number or a shape on the host from a tensor's values")
        op = aten.clone.default if op is aten.lift_fresh.default else op  # a constant, which may be changed in place
        result = op(*args, **(kwargs or {}))
        # Detached aliases, so that no later in-place operation changes their shapes.
        args, kwargs, outputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, tree_leaves(result)))
        if op._schema.is_mutable:
            if torch.Tag.inplace_view not in op.tags:
                self.calls += numpy_calls(op, args, kwargs, args[0]) or [partial(op._op, *args, **kwargs)]
        elif "empty" not in op.name() and not _storage_pointers(outputs) <= _storage_pointers((args, kwargs)):
            self.calls += numpy_calls(op, args, kwargs, outputs[0]) or [_replay_call(outputs, op, args, kwargs)]
        return result


def reads_values(op: Any, args: Any) -> bool:
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _storage_pointers(tree: Any) -> set[int]:
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}


def _replay_call(outputs: list[Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
    if op in _ARITHMETIC and args[0].dtype == torch.float32 and not isinstance(args[1], Tensor):
        args = args[0], torch.tensor(args[1], dtype=torch.float32)  # torch would convert it at every call
    if op in (aten.clone.default, aten._to_copy.default):
        return partial(outputs[0].copy_, args[0])
    if (variant := _out_variant(op)) and all(isinstance(output, Tensor) for output in outputs):
        kept = {name: value for name, value in kwargs.items() if name in _inputs(variant)}
        names = [argument.name for argument in variant._schema.arguments if argument.is_out]
        function = getattr(torch, op.overloadpacket.__name__) if op in _ALSO_IN_TORCH else variant._op
        return partial(function, *args, **kept, **dict(zip(names, outputs, strict=True)))

    def compute_and_copy() -> None:
        result = op._op(*args, **kwargs)
        for output, value in zip(outputs, [result] if isinstance(result, Tensor) else result, strict=True):
            if output is not None:
                output.copy_(value)

    return compute_and_copy


def _inputs(op: Any) -> dict[str, str]:
    return {argument.name: str(argument.type) for argument in op._schema.arguments if not argument.is_out}


@functools.cache
def _out_variant(op: Any) -> Any:
    """Returns the overload of `op` that writes into given tensors, if there is one."""
    if any(str(result.type) != "Tensor" for result in op._schema.returns):
        return None
    shorter = {name: type_name for name, type_name in _inputs(op).items() if name not in _TAKEN_FROM_OUT}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    writing = [overload for overload in overloads if any(argument.is_out for argument in overload._schema.arguments)]
    return next((overload for overload in writing if _inputs(overload) in (_inputs(op), shorter)), None)
