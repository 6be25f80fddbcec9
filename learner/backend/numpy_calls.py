"""NumPy's versions of small operations on a tape. They give the same bits as torch's, for a fraction of the overhead.

Only operations whose result IEEE 754 fixes are here: no sums, products of matrices or transcendental functions.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from volery.common.spec import Array

aten = torch.ops.aten

_MAX_VALUES = 2048
_DTYPES = torch.float32, torch.float64, torch.int64, torch.bool
_ELEMENTWISE: dict[Any, np.ufunc] = {
    **dict.fromkeys([aten.add.Tensor, aten.add_.Tensor], np.add),
    **dict.fromkeys([aten.mul.Tensor, aten.mul_.Tensor, aten.mul.Scalar], np.multiply),
    aten.sub.Tensor: np.subtract,
    aten.div.Tensor: np.divide,
    aten.neg.default: np.negative,
    aten.abs.default: np.absolute,
    aten.lt.Tensor: np.less,
}


def numpy_calls(op: Any, args: Any, kwargs: dict[str, Any], output: Any) -> list[Callable[[], Any]]:
    """Returns calls that write the operation's result into `output`, or none if NumPy has no such version of it."""
    tensors = [each for each in (*args, output) if isinstance(each, Tensor)]
    if not isinstance(output, Tensor) or not all(map(_is_small, tensors)):
        return []
    out = output.numpy()
    if op in (aten._to_copy.default, aten.clone.default) or (op is aten.copy_.default and isinstance(args[1], Tensor)):
        return [partial(np.copyto, out, args[op is aten.copy_.default].numpy(), "unsafe")]
    if kwargs:
        return []
    if op is aten.argmax.default and len(args) == 2:
        return [partial(args[0].numpy().argmax, args[1], out)]
    if op is aten.where.self and args[1].dtype == args[2].dtype:
        return [
            partial(np.copyto, out, args[2].numpy()),
            partial(np.copyto, out, args[1].numpy(), where=args[0].numpy()),
        ]
    if op in (aten.relu.default, aten.relu_.default):
        return [partial(np.maximum, args[0].numpy(), np.zeros((), out.dtype), out=out)]
    if op in (aten.clamp.default, aten.clamp.Tensor) and args[0].dtype == output.dtype:
        bounds = [
            (limit, bound)
            for limit, bound in zip((np.maximum, np.minimum), args[1:], strict=False)
            if bound is not None
        ]
        sources = args[0].numpy(), out
        if all(_converts_exactly(bound, output.dtype) for _, bound in bounds):
            return [
                partial(limit, x, _array(bound, out), out=out)
                for (limit, bound), x in zip(bounds, sources, strict=False)
            ]
    if op is aten.pow.Tensor_Scalar and args[1] == 2 and args[0].dtype == output.dtype:
        return [partial(np.square, args[0].numpy(), out)]
    if (function := _ELEMENTWISE.get(op)) and len(args) == function.nin:
        dtype = torch.result_type(args[0], args[-1]) if op is aten.lt.Tensor else output.dtype
        if dtype != torch.bool and all(_converts_exactly(each, dtype) for each in args):
            like = torch.empty(0, dtype=dtype).numpy()
            return [partial(function, *(_array(each, like) for each in args), out)]
    return []


def _is_small(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() <= _MAX_VALUES and tensor.dtype in _DTYPES


def _converts_exactly(operand: Any, dtype: torch.dtype) -> bool:
    """Whether both libraries compute with this operand in `dtype`. Their rules for mixed dtypes differ."""
    if isinstance(operand, Tensor):
        return operand.dtype == dtype or (operand.dtype, dtype, operand.dim() > 0) == (
            torch.float32,
            torch.float64,
            True,
        )
    return isinstance(operand, int | float)


def _array(operand: Any, like: Array) -> Array:
    return operand.numpy() if isinstance(operand, Tensor) else np.array(operand, like.dtype)
