"""A list of strokes as a picture, as the frames of a video, or as an SVG."""

from collections.abc import Iterator, Sequence

import numpy as np

from volery.painting.composition import Stroke
from volery.painting.env import Picture
from volery.painting.strokes import SHAPE_NUMBERS, WHOLE, Tile, discs, lay_strokes, to_bytes


def draw_frames(strokes: Sequence[Stroke], size: tuple[int, int], count: int) -> Iterator[Picture]:
    """Yields up to `count` pictures of this height and width, after evenly many strokes. The last has them all."""
    canvas = np.zeros((3, *size), np.float32)
    for done, stroke in enumerate(strokes, 1):
        lay_strokes(canvas, stroke.numbers, stroke.tile)
        if done * count // len(strokes) > (done - 1) * count // len(strokes):
            yield to_bytes(canvas)


def draw_svg(strokes: Sequence[Stroke], size: tuple[int, int]) -> str:
    """Each stroke is a rectangle of its colour, seen through a mask of its discs, whose grey is their opacity."""
    tiles = {tile: number for number, tile in enumerate(dict.fromkeys(stroke.tile for stroke in strokes))}
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{size[1]}" height="{size[0]}" viewBox="0 0 1000 1000" '
        'preserveAspectRatio="none">',
        '<rect width="1000" height="1000"/>',
        *(_fade_masks(tile, number) for tile, number in tiles.items() if tile != WHOLE),
    ]
    for number, (numbers, tile) in enumerate(strokes):
        numbers = np.clip(np.asarray(numbers, np.float64), 0, 1)
        circles = "".join(
            f'<circle cx="{1000 * (tile.left + x * tile.side):.1f}" cy="{1000 * (tile.top + y * tile.side):.1f}" '
            f'r="{1000 * radius * tile.side:.2f}" fill="{_colour(opacity, opacity, opacity)}"/>'
            for x, y, radius, opacity in discs(numbers)
        )
        paint = f'<rect {_box(tile)} fill="{_colour(*numbers[SHAPE_NUMBERS:])}" mask="url(#stroke{number})"/>'
        if tile != WHOLE:
            paint = f'<g mask="url(#x{tiles[tile]})"><g mask="url(#y{tiles[tile]})">{paint}</g></g>'
        lines.append(f'<mask id="stroke{number}">{circles}</mask>{paint}')
    return "\n".join([*lines, "</svg>\n"])


def _fade_masks(tile: Tile, number: int) -> str:
    masks, ramp = "", tile.fade / tile.side
    for axis, start, direction in ("x", tile.left, ""), ("y", tile.top, ' x2="0" y2="1"'):
        stops = {0: start < 1e-9, ramp: True, 1 - ramp: True, 1: start + tile.side > 1 - 1e-9}
        gradient = "".join(f'<stop offset="{at:.4f}" stop-color="{_colour(*[x] * 3)}"/>' for at, x in stops.items())
        masks += f'<linearGradient id="ramp-{axis}{number}"{direction}>{gradient}</linearGradient>'
        masks += f'<mask id="{axis}{number}"><rect {_box(tile)} fill="url(#ramp-{axis}{number})"/></mask>'
    return masks


def _box(tile: Tile) -> str:
    sides = {"x": tile.left, "y": tile.top, "width": tile.side, "height": tile.side}
    return " ".join(f'{name}="{1000 * value:.2f}"' for name, value in sides.items())


def _colour(*parts: float) -> str:
    return "#" + bytes(round(255 * part) for part in parts).hex()
