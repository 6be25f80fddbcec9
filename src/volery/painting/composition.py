"""Painting a picture of any size with a trained policy: all of it first, and then each tile of a grid."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from volery.painting.env import Observation, Picture, squared_error
from volery.painting.strokes import WHOLE, Tile, lay_strokes, to_bytes, to_floats

MAX_GRID = 16

Act = Callable[[Observation], NDArray[Any]]
"""Returns a bundle of strokes for each observation of a batch."""


class Stroke(NamedTuple):
    """A stroke's 13 numbers, and the part of the picture that they refer to."""

    numbers: NDArray[Any]
    tile: Tile


def compose(act: Act, picture: Picture, size: int, steps: int, grid: int) -> list[Stroke]:
    """`size` and `steps` are those of the policy's environment."""
    strokes = list(_whole(act, _stretched(picture, size), steps))
    return strokes + list(_tiles(act, picture, strokes, size, steps, grid)) if grid > 1 else strokes


def _whole(act: Act, target: Picture, steps: int) -> Iterator[Stroke]:
    canvas = np.zeros_like(target)
    for step in range(steps):
        (bundle,) = act({"canvas": canvas[None], "target": target[None], "step": np.array([step])})
        lay_strokes(floats := to_floats(canvas), bundle)
        canvas = to_bytes(floats)
        yield from (Stroke(numbers, WHOLE) for numbers in bundle)


def _tiles(act: Act, picture: Picture, under: list[Stroke], size: int, steps: int, grid: int) -> Iterator[Stroke]:
    """There are no seams: tiles share one canvas and overlap by a quarter, and paint fades out before a tile's edge.

    The policy never trained on a canvas that it did not begin itself, so a stroke that does not help is left out.
    """
    stride = 3 * size // 4
    side = stride * (grid - 1) + size
    target, canvas = _stretched(picture, side), np.zeros((3, side, side), np.float32)
    for stroke in under:
        lay_strokes(canvas, stroke.numbers)
    starts = range(0, grid * stride, stride)
    for step in range(steps):
        for top in starts:
            areas = [np.s_[top : top + size, left : left + size] for left in starts]
            canvases = np.stack([to_bytes(canvas[:, *area]) for area in areas])
            targets = np.stack([target[area] for area in areas])
            bundles = act({"canvas": canvases, "target": targets, "step": np.full(grid, step)})
            for left, area, bundle in zip(starts, areas, bundles, strict=True):
                tile = Tile(left / side, top / side, size / side, size / 8 / side)
                for numbers in bundle:
                    before = canvas[:, *area].copy()
                    lay_strokes(canvas, numbers, tile)
                    old, new = (squared_error(to_bytes(x), target[area]) for x in (before, canvas[:, *area]))
                    if new < old:
                        yield Stroke(numbers, tile)
                    else:
                        canvas[:, *area] = before


def _stretched(picture: Picture, side: int) -> Picture:
    return np.array(Image.fromarray(picture).resize((side, side), Image.Resampling.BILINEAR))
