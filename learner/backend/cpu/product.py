"""Matrix products with bf16 operands and fp32 sums.

The instruction (VDPBF16PS) takes its operands as *pairs*: two bf16 numbers in one uint32, neighbours along the axis
that is summed over.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from volery.common.spec import Array

ROWS, COLUMNS = 4, 64  # of a tile, whose sums fill 16 of the 32 vector registers
_LANES = 16


@intrinsic
def _tile(_: Any, left: Any, right: Any, start: Any, floor: Any, out: Any, row: Any, column: Any) -> Any:
    """One tile of `out = max(start + left @ right, floor)`. Compilers do not find this instruction by themselves."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        floats, pairs = ir.VectorType(ir.FloatType(), _LANES), ir.VectorType(ir.IntType(32), _LANES)
        kind = ir.FunctionType(floats, [floats, pairs, pairs])
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
        left, right, start, out = 0, 1, 2, 4
        arrays = {i: context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 1, 2, 4)}
        rows = [builder.add(arguments[5], arguments[5].type(i)) for i in range(ROWS)]
        columns = [builder.add(arguments[6], arguments[6].type(i)) for i in range(0, COLUMNS, _LANES)]

        def at(array: int, *index: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, signature.args[array], arrays[array], index)

        def load(vector: Any, pointer: Any) -> Any:
            return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=4)

        def spread(vector: Any, value: Any) -> Any:
            first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, pairs(None))

        sums = [[cgutils.alloca_once_value(builder, load(floats, at(start, c))) for c in columns] for _ in rows]
        with cgutils.for_range(builder, builder.extract_value(arrays[right].shape, 0)) as loop:
            vectors = [load(pairs, at(right, loop.index, c)) for c in columns]
            for r, row_sums in zip(rows, sums, strict=True):
                pair = spread(pairs, builder.load(at(left, r, loop.index)))
                for vector, total in zip(vectors, row_sums, strict=True):
                    builder.store(builder.call(multiply_add, [builder.load(total), pair, vector]), total)
        lowest = spread(floats, arguments[3])
        for r, row_sums in zip(rows, sums, strict=True):
            for c, total in zip(columns, map(builder.load, row_sums), strict=True):
                bounded = builder.select(builder.fcmp_ordered("<", total, lowest), lowest, total)  # keeps a NaN
                builder.store(bounded, builder.bitcast(at(out, r, c), floats.as_pointer()), align=4)

    return types.void(left, right, start, types.float32, out, types.intp, types.intp), generate


@njit(inline="always")
def _pair(first: Any, second: Any) -> Any:
    """From the bits of two float32 numbers, rounded to nearest."""
    half = np.uint32(0x8000)
    return np.uint32(np.uint32(first + half) >> 16) | np.uint32(np.uint32(second + half) & np.uint32(0xFFFF0000))


@njit(cache=True)
def _aligned(rows: int, columns: int) -> Array:
    """Zero from `columns` up to whole tiles, and a cache line more, or its rows would all share a few cache sets."""
    width = -(-columns // COLUMNS) * COLUMNS + _LANES
    memory = np.empty(rows * width + _LANES, np.uint32)
    skip = -np.int64(memory.ctypes.data) % 64 // 4
    pairs = memory[skip : skip + rows * width].reshape(rows, width)
    pairs[:, columns : width - _LANES] = 0
    return pairs


@njit(cache=True)
def pair_columns(matrix: Array) -> Array:
    """[M, K] to [M, K / 2]. An odd last column is paired with zero."""
    bits = matrix.view(np.uint32)
    count, size = bits.shape
    pairs = np.empty((count, (size + 1) // 2), np.uint32)
    for i in range(count):
        source, target = bits[i], pairs[i]
        for k in range(size // 2):
            target[k] = _pair(source[2 * k], source[2 * k + 1])
        if size % 2:
            target[-1] = _pair(source[-1], np.uint32(0))
    return pairs


@njit(cache=True)
def pair_rows(matrix: Array) -> Array:
    """[K, N] to [K / 2, N padded], for an even K."""
    bits = matrix.view(np.uint32)
    pairs = _aligned(len(bits) // 2, bits.shape[1])
    for k in range(len(pairs)):
        first, second, target = bits[2 * k], bits[2 * k + 1], pairs[k]
        for j in range(len(first)):
            target[j] = _pair(first[j], second[j])
    return pairs


@njit(cache=True)
def transposed(pairs: Array) -> Array:
    """[N, K / 2] to [K / 2, N padded], for N in whole tiles."""
    result = _aligned(pairs.shape[1], len(pairs))
    for block in range(len(pairs) // 8):
        for k in range(pairs.shape[1]):
            for j in range(8):
                result[k, 8 * block + j] = pairs[8 * block + j, k]
    return result


@njit(cache=True)
def product(left: Array, right: Array, start: Array, floor: float, out: Array) -> None:
    """out[M, N] = max(start[N] + left[M, K / 2] @ right[K / 2, N], floor), for M and N in whole tiles."""
    for column in range(0, out.shape[1], COLUMNS):
        for row in range(0, len(out), ROWS):
            _tile(left, right, start, np.float32(floor), out, row, column)  # type: ignore[call-arg]
