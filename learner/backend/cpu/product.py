"""Matrix products of fp32 or bf16 operands, with fp32 sums.

The bf16 instruction (VDPBF16PS) takes its operands as *pairs*: two bf16 numbers in one uint32, neighbours along the
axis that is summed over. The argument `precision` is an empty array whose dtype chooses: float32, or uint32 for pairs.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from volery.common.spec import Array
from volery.learner.backend.hardware import cpu_has

ROWS, COLUMNS = 8, 64  # multiples of every tile's height and width
_LANES = 16 if cpu_has("avx512f") else 8
TILE_ROWS = 4
_TILE = TILE_ROWS, 64 if _LANES == 16 else 16  # its sums fill half of the vector registers
_CACHE_LINE = 16  # numbers in a cache line


def _product(_: Any, left: Any, right: Any, start: Any, floor: Any, out: Any) -> Any:
    """out[M, N] = max(start[N] + left[M, K] @ right[K, N], floor), for M and N in whole tiles.

    Compilers neither find the bf16 instruction nor keep a tile in registers by themselves.
    """
    is_bf16 = right.dtype == types.uint32
    height, width = _TILE

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        floats, words = ir.VectorType(ir.FloatType(), _LANES), ir.VectorType(ir.IntType(32), _LANES)
        operands = words if is_bf16 else floats
        left, right, start, out = 0, 1, 2, 4
        arrays = {i: context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 1, 2, 4)}

        def at(array: int, *index: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, signature.args[array], arrays[array], index)

        def load(vector: Any, pointer: Any) -> Any:
            return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=4)

        def broadcast(vector: Any, value: Any) -> Any:
            first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, words(None))

        def along(array: int, axis: int, step: int) -> Any:
            end = builder.extract_value(arrays[array].shape, axis)
            return cgutils.for_range_slice(builder, end.type(0), end, end.type(step))

        with along(out, 1, width) as (column, _), along(out, 0, height) as (row, _):
            rows = [builder.add(row, row.type(i)) for i in range(height)]
            columns = [builder.add(column, column.type(i)) for i in range(0, width, _LANES)]
            sums = [[cgutils.alloca_once_value(builder, load(floats, at(start, c))) for c in columns] for _ in rows]
            with along(right, 0, 1) as (k, _):
                vectors = [load(operands, at(right, k, c)) for c in columns]
                for r, row_sums in zip(rows, sums, strict=True):
                    factor = broadcast(operands, builder.load(at(left, r, k)))
                    for vector, total in zip(vectors, row_sums, strict=True):
                        builder.store(_multiply_add(builder, builder.load(total), factor, vector), total)
            lowest = broadcast(floats, arguments[3])
            for r, row_sums in zip(rows, sums, strict=True):
                for c, total in zip(columns, map(builder.load, row_sums), strict=True):
                    bounded = builder.select(builder.fcmp_ordered("<", total, lowest), lowest, total)  # keeps a NaN
                    builder.store(bounded, builder.bitcast(at(out, r, c), floats.as_pointer()), align=4)

    return types.void(left, right, start, types.float32, out), generate


product: Any = intrinsic(_product)


def _multiply_add(builder: Any, total: Any, left: Any, right: Any) -> Any:
    """Without the bf16 instruction, it splits the pairs. That is slow, but lets any CPU test the rest of the code."""

    def call(name: str, *values: Any) -> Any:
        signature = ir.FunctionType(total.type, [value.type for value in values])
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)

    if left.type == total.type:
        return call(f"llvm.fmuladd.v{_LANES}f32", left, right, total)
    if cpu_has("avx512bf16"):
        return call("llvm.x86.avx512bf16.dpbf16ps.512", total, left, right)
    for take, constant in (builder.and_, -0x10000), (builder.shl, 16):
        halves = (builder.bitcast(take(pairs, pairs.type([constant] * _LANES)), total.type) for pairs in (left, right))
        total = _multiply_add(builder, total, *halves)
    return total


def as_left(matrix: Array, precision: Array) -> Array:
    """Packs [M, K] as a left operand. This and the next two functions exist only in compiled code."""
    raise NotImplementedError


def as_right(matrix: Array, precision: Array) -> Array:
    """Packs [K, N] as a right operand. K must be even."""
    raise NotImplementedError


def transposed_as_left(matrix: Array, precision: Array) -> Array:
    """Packs the transpose of [K, M] as a left operand. K must be a multiple of ROWS."""
    raise NotImplementedError


@njit(cache=True)
def transposed_as_right(matrix: Array, precision: Array) -> Array:
    """Packs the transpose of [N, K] as a right operand. N must be a multiple of ROWS."""
    source = as_left(matrix, precision)
    result = _aligned(source.shape[1], len(source), source)
    for block in range(len(source) // 8):
        for k in range(source.shape[1]):
            for j in range(8):
                result[k, 8 * block + j] = source[8 * block + j, k]
    return result


@njit(inline="always")
def _pair(first: Any, second: Any) -> Any:
    """Packs the bits of two float32 numbers as a bf16 pair, rounding to nearest."""
    half = np.uint32(0x8000)
    return np.uint32(np.uint32(first + half) >> 16) | np.uint32(np.uint32(second + half) & np.uint32(0xFFFF0000))


@njit(cache=True)
def _aligned(rows: int, columns: int, like: Array) -> Array:
    """Allocates an aligned matrix, with zeros from `columns` up to whole tiles.

    Each row is one cache line longer than that, or all rows would share a few cache sets.
    """
    width = -(-columns // COLUMNS) * COLUMNS + _CACHE_LINE
    memory = np.empty(rows * width + _CACHE_LINE, like.dtype)
    skip = -np.int64(memory.ctypes.data) % 64 // 4
    matrix = memory[skip : skip + rows * width].reshape(rows, width)
    matrix[:, columns : width - _CACHE_LINE] = 0
    return matrix


@njit(cache=True)
def _padded(matrix: Array) -> Array:
    result = _aligned(len(matrix), matrix.shape[1], matrix)
    for k in range(len(matrix)):
        source, target = matrix[k], result[k]
        for j in range(len(source)):
            target[j] = source[j]
    return result


@njit(cache=True)
def _pair_columns(matrix: Array) -> Array:
    """Packs [M, K] into pairs, [M, K / 2]. An odd last column is paired with zero."""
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
def _pair_rows(matrix: Array) -> Array:
    """Packs [K, N] into pairs, [K / 2, N padded]."""
    bits = matrix.view(np.uint32)
    pairs = _aligned(len(bits) // 2, bits.shape[1], bits)
    for k in range(len(pairs)):
        first, second, target = bits[2 * k], bits[2 * k + 1], pairs[k]
        for j in range(len(first)):
            target[j] = _pair(first[j], second[j])
    return pairs


def _overload_by_precision(function: Any, for_floats: Any, for_pairs: Any) -> None:
    overload(function, strict=False)(
        lambda matrix, precision: for_pairs if precision.dtype == types.uint32 else for_floats
    )


_overload_by_precision(as_left, lambda matrix, precision: matrix, lambda matrix, precision: _pair_columns(matrix))
_overload_by_precision(
    as_right, lambda matrix, precision: _padded(matrix), lambda matrix, precision: _pair_rows(matrix)
)
_overload_by_precision(
    transposed_as_left,
    lambda matrix, precision: _padded(matrix).T,
    lambda matrix, precision: _pair_rows(matrix).T,
)
