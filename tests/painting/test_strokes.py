"""The rasteriser against discs drawn one by one, and the formats that strokes are written in."""

import ast
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pytest

import volery
from volery.painting.composition import Stroke, compose
from volery.painting.drawing import draw_frames, draw_svg
from volery.painting.strokes import WHOLE, Tile, discs, lay_strokes, stroke_masks

DOT = [0.5, 0.5, 0, 0, 0.5, 0.5, 1, 1]


def naive_mask(shape, size):
    y, x = (np.mgrid[:256, :256] + 0.5) / 256
    mask = np.zeros((256, 256))
    for across, down, radius, opacity in discs(shape):
        mask[np.hypot(x - across, y - down) <= radius] = opacity
    return mask.reshape(size, 256 // size, size, -1).mean(axis=(1, 3))


def test_the_curve_by_hand():
    found = discs(np.array([0.2, 0.0, 0.5, 1.0, 0.8, 0.9, 0.0, 1.0, 0.3, 0.9]))
    # At t = 1/3 the weights are 4/9, 4/9 and 1/9, and the middle point is (0.5, 0.9).
    expected = [[0.2, 0, 1 / 256, 0.3], [0.4, 0.5, 1 / 256 + 1 / 12, 0.5], [0.8, 0.9, 65 / 256, 0.9]]
    np.testing.assert_allclose(found[[0, 33, 99]], expected)


@pytest.mark.parametrize("size", [8, 32, 128])
def test_masks_equal_those_of_discs_drawn_in_turn(size):
    shapes = np.random.default_rng(size).random((8, 10))
    shapes[:3] = shapes[:3].round()
    np.testing.assert_allclose(stroke_masks(shapes, size), [naive_mask(each, size) for each in shapes], atol=1e-6)


def test_strokes_are_laid_in_order_and_their_discs_do_not_add_up():
    canvas = np.zeros((3, 16, 16), np.float32)
    lay_strokes(canvas, [[*DOT, 0.5, 0.5, 1, 0, 0], [*DOT, 0.5, 0.5, 0, 0, 1]])
    assert canvas[:, 8, 8].tolist() == [0.25, 0, 0.5]
    assert canvas[2].mean() == pytest.approx(0.5 * np.pi * (65 / 256) ** 2, rel=0.01)


def test_a_tile_s_paint_fades_out_before_its_inner_edges_only():
    canvas, along_the_top = np.zeros((3, 100, 100), np.float32), [0, 0, 0.5, 0.5, 1, 0, *[1] * 7]
    lay_strokes(canvas, [along_the_top], Tile(0, 0, 0.5, 0.1))
    np.testing.assert_allclose(canvas[0, 0], np.clip((49.5 - np.arange(100)) / 10, 0, 1), atol=1e-6)


def test_tiles_leave_no_seams():
    """A painter that fills every other tile with paint would leave a chequerboard with sharp edges."""
    rows = [[0, y, 0.5, 0.5, 1, y, 1, 1, 1, 1, 1, 1, 1] for y in (0.1, 0.5, 0.9)]

    def act(obs):
        return np.array(rows)[None] * (np.arange(len(obs["step"])) % 2)[:, None, None]

    strokes = compose(act, np.full((50, 70, 3), 255, np.uint8), size=32, steps=1, grid=4)
    (picture,) = draw_frames(strokes, (208, 208), 1)
    inside = picture[8:, 8:].astype(int)  # the first pass leaves a dot in the corner
    assert (inside.min(), inside.max()) == (0, 255)
    assert np.abs(np.diff(inside, axis=1)).max() <= 255 / 8 * 2


def test_an_svg_has_each_disc_where_the_rasteriser_has_it():
    numbers = np.random.default_rng(0).random(13)
    svg = ET.fromstring(draw_svg([Stroke(numbers, WHOLE), Stroke(numbers, Tile(0.5, 0.25, 0.5, 0.1))], (30, 40)))
    assert (svg.get("height"), svg.get("width")) == ("30", "40")
    circles = svg.findall(".//{*}circle")
    found = [[*(float(x.get(k)) / 1000 for k in ("cx", "cy", "r")), int(x.get("fill")[1:3], 16) / 255] for x in circles]
    expected = discs(numbers), discs(numbers) * [0.5, 0.5, 0.5, 1] + [0.5, 0.25, 0, 0]
    np.testing.assert_allclose(found, np.concatenate(expected), atol=2e-3)


def test_the_painter_imports_only_public_names():
    files = list(Path(volery.__file__).with_name("painting").glob("*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    names = {f"{x.module}.{name.name}" for x in nodes if isinstance(x, ast.ImportFrom) for name in x.names}
    names |= {name.name for x in nodes if isinstance(x, ast.Import) for name in x.names}
    ours = {name for name in names if name.startswith("volery") and not name.startswith("volery.painting.")}
    assert "volery.Algorithm" in ours
    assert ours <= {f"volery.{name}" for name in volery.__all__}
