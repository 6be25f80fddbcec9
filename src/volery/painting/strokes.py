"""The exact rasteriser of brush strokes.

A stroke is 13 numbers from 0 to 1: the start, middle and end points of a quadratic Bézier curve as x and y, the radius
at the start and the end, the opacity at the start and the end, and red, green and blue. The middle point is relative:
on each axis, 0 is the start point and 1 the end point. The brush is a row of discs along the curve, and each disc
replaces those before it, so a stroke does not get darker where they overlap.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

SHAPE_NUMBERS, STROKE_NUMBERS = 10, 13
_DISCS = 100
_MIN_RADIUS, _RADIUS_RANGE = 1 / 256, 1 / 4
_MIN_SAMPLES_A_SIDE = 256

Floats = NDArray[np.float32]


class Tile(NamedTuple):
    """The square of a canvas that a stroke's numbers refer to, as fractions of the canvas's sides."""

    left: float = 0.0
    top: float = 0.0
    side: float = 1.0
    fade: float = 1.0
    """The distance over which paint fades out before an edge of the tile that lies inside the canvas."""


WHOLE = Tile()


def lay_strokes(canvas: Floats, strokes: NDArray[Any], tile: Tile = WHOLE) -> None:
    """Paints strokes, [count, 13], in order onto a canvas, [3, height, width] from 0 to 1."""
    for stroke in np.clip(np.asarray(strokes, np.float64), 0, 1).reshape(-1, STROKE_NUMBERS):
        _lay(canvas, discs(stroke), stroke[SHAPE_NUMBERS:], _samples(min(canvas.shape[1:]) * tile.side), tile)


def stroke_masks(shapes: NDArray[Any], size: int) -> Floats:
    """Returns how much of each pixel each stroke covers, [count, size, size], from its first 10 numbers."""
    masks, white = np.zeros((len(shapes), 1, size, size), np.float32), np.ones(1)
    for mask, shape in zip(masks, np.asarray(shapes, np.float64), strict=True):
        _lay(mask, discs(shape), white, _samples(size), WHOLE)
    return masks[:, 0]


def to_bytes(canvas: Floats) -> NDArray[np.uint8]:
    """Returns a canvas as a picture, [height, width, 3]."""
    return np.rint(255 * np.moveaxis(canvas, 0, -1)).astype(np.uint8, order="C")


def to_floats(picture: NDArray[np.uint8]) -> Floats:
    return np.moveaxis(picture, -1, 0).astype(np.float32, order="C") / np.float32(255)


def _samples(pixels: float) -> int:
    """The samples along each side of a pixel. With these, even the thinnest stroke is two samples wide."""
    return max(2, math.ceil(_MIN_SAMPLES_A_SIDE / max(pixels, 8)))


@njit(cache=True)
def discs(stroke: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the x, y, radius and opacity of each of a stroke's discs, [100, 4]."""
    found = np.empty((_DISCS, 4))
    for index in range(_DISCS):
        t = index / (_DISCS - 1)
        for axis in range(2):
            start, end = stroke[axis], stroke[4 + axis]
            middle = start + stroke[2 + axis] * (end - start)
            found[index, axis] = (1 - t) ** 2 * start + 2 * t * (1 - t) * middle + t**2 * end
        found[index, 2] = _MIN_RADIUS + _RADIUS_RANGE * ((1 - t) * stroke[6] + t * stroke[7])
        found[index, 3] = (1 - t) * stroke[8] + t * stroke[9]
    return found


@njit(cache=True)
def fading(position: float, start: float, tile: Tile) -> float:
    """Returns the share of its opacity that paint keeps at this position on one axis, on which the tile has `start`."""
    share = 1.0
    if start > 1e-9:
        share = min(share, (position - start) / tile.fade)
    if start + tile.side < 1 - 1e-9:
        share = min(share, (start + tile.side - position) / tile.fade)
    return max(share, 0.0)


@njit(cache=True)
def _lay(canvas: Floats, brush: NDArray[np.float64], colour: NDArray[np.float64], samples: int, tile: Tile) -> None:
    """Works one row of pixels at a time, so that its memory does not grow with the canvas's area."""
    planes, height, width = canvas.shape
    top, bottom = 1.0, 0.0
    for index in range(_DISCS):
        top, bottom = min(top, brush[index, 1] - brush[index, 2]), max(bottom, brush[index, 1] + brush[index, 2])
    first, last = int((tile.top + top * tile.side) * height), int((tile.top + bottom * tile.side) * height)
    line, cover = np.zeros(width * samples), np.zeros(width)
    for row in range(max(first, 0), min(last + 1, height)):
        left, right = width, 0
        for sample in range(samples):
            y = ((row + (sample + 0.5) / samples) / height - tile.top) / tile.side
            start, end = _fill_line(line, brush, y, tile)
            left, right = min(left, start // samples), max(right, (end + samples - 1) // samples)
            for column in range(start // samples, (end + samples - 1) // samples):
                for at in range(column * samples, (column + 1) * samples):
                    cover[column] += line[at]
                    line[at] = 0
        scale = fading((row + 0.5) / height, tile.top, tile) / samples**2
        for column in range(left, right):
            opacity = cover[column] * scale * fading((column + 0.5) / width, tile.left, tile)
            cover[column] = 0
            for plane in range(planes):
                canvas[plane, row, column] += opacity * (colour[plane] - canvas[plane, row, column])


@njit(cache=True)
def _fill_line(line: NDArray[np.float64], brush: NDArray[np.float64], y: float, tile: Tile) -> tuple[int, int]:
    """Writes the brush's opacity along one line of samples, and returns the range that it may have written.

    A disc is written once the next is known, and only where that one does not replace it.
    """
    count = len(line)
    lowest, highest, start, end, opacity = count, 0, 0, 0, 0.0
    for index in range(_DISCS + 1):
        next_start = next_end = 0
        if index < _DISCS:
            square = brush[index, 2] ** 2 - (y - brush[index, 1]) ** 2
            if square < 0:
                continue
            centre, half = (
                (tile.left + brush[index, 0] * tile.side) * count - 0.5,
                math.sqrt(square) * tile.side * count,
            )
            next_start, next_end = max(math.ceil(centre - half), 0), min(math.floor(centre + half) + 1, count)
            if next_start >= next_end:
                continue
            lowest, highest = min(lowest, next_start), max(highest, next_end)
        for at in range(start, min(end, next_start)):
            line[at] = opacity
        for at in range(max(start, next_end), end):
            line[at] = opacity
        start, end, opacity = next_start, next_end, brush[min(index, _DISCS - 1), 3]
    return lowest, highest
