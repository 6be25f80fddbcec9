"""Numba kernels for shift and intensity on a CPU, where torch takes several passes over the bytes."""

import numpy as np
from numba import njit

from volery.common.spec import Array


@njit(cache=True)
def shifted(images: Array, offsets: Array) -> Array:
    """Shifts images, [B, planes, H, W].

    Each pixel takes the value that lies `offsets`, [B, 2], below and to the right of it, or the nearest on the edge.
    """
    count, planes, height, width = images.shape
    result = np.empty_like(images)
    for i in range(count):
        down, right = _clamp_offset(offsets[i, 0], height), _clamp_offset(offsets[i, 1], width)
        top, bottom = max(0, -down), min(height, height - down)
        for plane in range(planes):
            source, target = images[i, plane], result[i, plane]
            # One long copy. The pixels that wrap around from neighbouring rows are overwritten below.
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
def scaled_stacks(images: Array, factors: Array) -> Array:
    """Scales bytes, [B, 4, H, W], to floats, [B, H, W, 4]. The compiler vectorises only for a fixed number of
    planes."""
    count, _, height, width = images.shape
    result = np.empty((count, height, width, 4), np.float32)
    pixels = np.empty(4 * height * width, np.uint8)
    for i in range(count):
        source, target, factor = images[i].reshape(4, -1), result[i].reshape(-1), factors[i]
        for pixel in range(height * width):
            for plane in range(4):
                pixels[4 * pixel + plane] = source[plane, pixel]
        for k in range(len(pixels)):
            target[k] = np.float32(pixels[k]) * factor
    return result


@njit(inline="always")
def _clamp_offset(offset: int, size: int) -> int:
    return min(max(offset, 1 - size), size - 1)


@njit(inline="always")
def _copy(source: Array, target: Array) -> None:
    """Copies as many elements as `target` holds. Assigning a slice is several times slower."""
    for k in range(len(target)):
        target[k] = source[k]
