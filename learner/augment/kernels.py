"""Rearranging images of bytes on a CPU, which torch does one byte at a time."""

import numpy as np
from numba import njit

from volery.common.spec import Array


@njit(cache=True)
def shifted(images: Array, offsets: Array) -> Array:
    """[B, planes, H, W]. Each pixel becomes the one that lies `offsets`, [B, 2], below and to the right of it, or the
    nearest on the edge."""
    count, planes, height, width = images.shape
    result = np.empty_like(images)
    for i in range(count):
        down, right = _within(offsets[i, 0], height), _within(offsets[i, 1], width)
        top, bottom = max(0, -down), min(height, height - down)
        for plane in range(planes):
            source, target = images[i, plane], result[i, plane]
            # One long copy. What it wraps around from the neighbouring rows is then painted over.
            start, stop = top * width + max(0, -right), bottom * width - max(0, right)
            _copy(source.reshape(-1)[start + down * width + right :], target.reshape(-1)[start:stop])
            first, last, edge = (0, -right, 0) if right < 0 else (width - right, width, width - 1)
            for column in range(first, last):
                _copy(source[top + down :, edge], target[top:bottom, column])
            for row in range(top):
                _copy(target[top], target[row])
            for row in range(bottom, height):
                _copy(target[bottom - 1], target[row])
    return result


@njit(cache=True)
def four_planes_innermost(images: Array) -> Array:
    """[B, 4, H, W] to [B, H, W, 4]. Only with a constant count does the compiler shuffle whole vectors."""
    count, _, height, width = images.shape
    result = np.empty((count, height, width, 4), images.dtype)
    for i in range(count):
        source, target = images[i].reshape(4, -1), result[i].reshape(-1)
        for pixel in range(height * width):
            for plane in range(4):
                target[4 * pixel + plane] = source[plane, pixel]
    return result


@njit(inline="always")
def _within(offset: int, size: int) -> int:
    return min(max(offset, 1 - size), size - 1)


@njit(inline="always")
def _copy(source: Array, target: Array) -> None:
    """As much as `target` holds. Assigning a slice is several times slower."""
    for k in range(len(target)):
        target[k] = source[k]
