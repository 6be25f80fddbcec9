"""A picture is read as a viewer shows it, however it was saved."""

import io
import os

import numpy as np
import pytest
from pictures import save
from PIL import Image, ImageOps

from volery import UserError, find_pictures, picture_size, read_picture
from volery.common import pictures

GREYS = np.arange(0, 240, 10, np.uint8).reshape(4, 6)
CLEAN = np.stack([GREYS] * 3, axis=-1)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "gif"), ("LA", "png"), ("RGBA", "tif"), ("CMYK", "tif"), ("RGB", "BMP"), ("L", "pgm")],
)
def test_every_mode_gives_the_same_colours(mode, suffix, tmp_path):
    Image.fromarray(GREYS).convert(mode).save(path := tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(read_picture(path), CLEAN, strict=True)


def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path):
    Image.fromarray(GREYS.astype(np.uint16) * 257).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_picture(tmp_path / "a.png"), CLEAN)


def test_what_is_transparent_is_white(tmp_path):
    path = save(tmp_path / "a.png", [[[200, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 51]]])
    assert read_picture(path).tolist() == [[[255] * 3, [0] * 3, [204] * 3]]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_a_photo_is_upright(suffix, orientation, tmp_path):
    (exif := Image.Exif())[0x0112] = orientation
    upright = CLEAN.repeat(8, 0).repeat(8, 1)
    stored = np.rot90(upright, {3: 2, 6: 1, 8: -1}[orientation])
    path = save(tmp_path / f"a.{suffix}", stored, exif=exif, quality=100)
    np.testing.assert_array_equal(ImageOps.exif_transpose(Image.open(path)).size, (48, 32))
    np.testing.assert_allclose(read_picture(path).astype(int), upright, atol=6)
    assert picture_size(path) == (32, 48)


def test_stray_files_are_not_pictures(tmp_path):
    wanted = [save(tmp_path / name, CLEAN) for name in ("a.JPG", "sub/é b.png")]
    for stray in "._a.JPG", "notes.txt", "Thumbs.db", ".cache/c.png", "__MACOSX/d.png":
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("x")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert find_pictures(tmp_path) == wanted


def test_an_unreadable_file_is_named_with_the_cause(tmp_path, monkeypatch):
    whole = save(tmp_path / "whole.png", np.random.default_rng(0).integers(0, 256, (64, 64, 3))).read_bytes()
    (tmp_path / "cut.png").write_bytes(whole[:5000])
    (tmp_path / "text.png").write_text("%!PS-Adobe-3.0 EPSF-3.0")
    os.mkfifo(tmp_path / "pipe.png")
    for name, cause in {"cut": "truncated", "text": "damaged", "pipe": "not a file", "gone": "does not exist"}.items():
        with pytest.raises(UserError, match=rf"{name}\.png cannot be read as a picture: .*{cause}"):
            read_picture(tmp_path / f"{name}.png")
    monkeypatch.setattr(pictures, "MAX_PIXELS", 1000)
    with pytest.raises(UserError, match="more than 1,000 pixels"):
        picture_size(tmp_path / "whole.png")


def test_a_sheet_has_its_frames_row_by_row():
    frames = [np.full((planes, 64, 64), 10 * number, np.uint8) for number, planes in enumerate([3, 1, 3])]
    sheet = np.array(Image.open(io.BytesIO(pictures.contact_sheet(frames, 2))))
    assert sheet[33::66, 33::66, 0].tolist() == [[0, 10], [20, 128]]


def test_a_damaged_exif_tag_counts_as_none_and_a_tiff_is_turned_once(tmp_path):
    Image.new("RGB", (30, 20)).save(tmp_path / "a.png", exif=b"Exif\0\0garbagegarbage")
    (turned := Image.Exif())[0x112] = 6
    Image.new("RGB", (20, 30)).save(tmp_path / "a.tiff", exif=turned)
    for name in "a.png", "a.tiff":
        assert picture_size(tmp_path / name) == read_picture(tmp_path / name).shape[:2] == (20, 30)


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("f4", 255), ("i4", 255), ("i4", 65_535)])
def test_32_bits_are_scaled_by_their_range(dtype, white, tmp_path):
    Image.fromarray(np.array([[0, white / 5, white]], dtype)).save(tmp_path / "a.tiff")
    assert read_picture(tmp_path / "a.tiff")[0, :, 0].tolist() == [0, 51, 255]


def test_linked_folders_are_followed_once(tmp_path):
    save(tmp_path / "other" / "a.png", np.zeros((2, 2)))
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "linked").symlink_to(tmp_path / "other")
    (tmp_path / "other" / "loop").symlink_to(tmp_path / "photos")
    assert find_pictures(tmp_path / "photos") == [tmp_path / "photos" / "linked" / "a.png"]
