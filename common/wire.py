"""The wire format: msgpack, with each array as dtype, shape and bytes. Nothing in it is ever evaluated."""

from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from volery.common.spec import Array, Columns

FORMAT = 1
_DTYPES = {np.dtype(code).str: np.dtype(code) for code in "?bBhHiIlLefd"}


class WireError(ValueError):
    """A message is malformed, or does not have the expected columns."""


def encode(header: Sequence[int], arrays: Columns) -> bytes:
    packed = {name: (array.dtype.str, array.shape, array.tobytes()) for name, array in arrays.items()}
    data: bytes = msgpack.packb((FORMAT, header, packed))
    return data


def decode(data: bytes, header_size: int) -> tuple[list[int], Columns]:
    """Returns the header and the arrays that `encode` was given. The arrays are read-only."""
    try:
        version, header, packed = msgpack.unpackb(data)
        if version != FORMAT:
            raise ValueError(f"its format is {version!r}, not {FORMAT}")
        if len(header) != header_size or not all(type(number) is int and number >= 0 for number in header):
            raise ValueError(f"its header is not {header_size} natural numbers")
        return header, {name: _array(*parts) for name, parts in packed.items()}
    except (ValueError, TypeError, AttributeError, OverflowError, msgpack.UnpackException) as error:
        raise WireError(f"malformed message: {error}") from error


def _array(dtype: str, shape: list[Any], data: bytes) -> Array:
    if dtype not in _DTYPES:
        raise ValueError(f"{dtype!r} is not a plain numeric dtype")
    return np.frombuffer(data, _DTYPES[dtype]).reshape(shape)
