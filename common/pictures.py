"""Picture files: finding and reading them as people have them, and laying out frames on one sheet."""

import contextlib
import io
import os
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from volery.common.errors import UserError
from volery.common.files import printable
from volery.common.spec import Array

PICTURE_SUFFIXES = ".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"
_PHOTO_SUFFIXES = *PICTURE_SUFFIXES, ".heic", ".heif"  # which cannot be read, but must not be left out silently
_EXIF_ERRORS = SyntaxError, ValueError, struct.error
MAX_PIXELS = 80_000_000
_FORMATS = "AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"  # Pillow would run Ghostscript for some others
_MIN_CELL, _GAP = 64, 2


def find_pictures(folder: str | os.PathLike[str]) -> list[Path]:
    """Returns the files in and below a folder that are named like pictures, sorted. Hidden ones are left out."""
    if not (root := Path(folder).expanduser()).is_dir():
        raise UserError(f"{printable(root)} {'is not a folder' if root.exists() else 'does not exist'}.")
    found: list[Path] = []
    visited = set[str]()
    for parent, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # as by a link to a folder above
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX", "@eaDir")))
        found += [Path(parent, x) for x in names if x.lower().endswith(_PHOTO_SUFFIXES) and not x.startswith(".")]
    return sorted(found)


def picture_size(path: str | os.PathLike[str]) -> tuple[int, int]:
    """Returns the height and width of the upright picture. It reads only the header, and raises like `read_picture`."""
    with _open(path) as image, contextlib.suppress(*_EXIF_ERRORS):
        # PNG's own `getexif` would decode the whole picture, to look for a tag after it. Pillow turns a TIFF itself.
        if image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            return image.size
    return image.size[::-1]


def read_picture(path: str | os.PathLike[str], size: tuple[int, int] | None = None) -> Array:
    """Returns a picture as a viewer shows it, uint8 [height, width, 3]: upright, and on white where it is transparent.

    With `size`, a height and a width, it is stretched to that. Raises UserError if the file cannot be read.
    """
    with _open(path) as opened:
        try:
            if size:
                opened.draft(None, (2 * max(size),) * 2)  # a JPEG is decoded much faster at a fraction of its size
            opened.load()
            image: Image.Image = opened
            with contextlib.suppress(*_EXIF_ERRORS):
                image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):  # converting would clip these, and not scale them
                image = Image.fromarray(_to_bytes(np.nan_to_num(np.asarray(image)), image.mode.startswith("I;16")))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            pixels = np.array(image.convert("RGB"))
        except Exception as error:  # Pillow's decoders raise many types
            raise _unreadable(path, error) from error
    return resized(pixels, size) if size else pixels


def resized(picture: Array, size: tuple[int, int]) -> Array:
    """Stretches uint8 [height, width, 3] to another height and width, with the filter of `pixels.size`."""
    return np.array(Image.fromarray(picture).resize(size[::-1], Image.Resampling.BILINEAR))


def encode_picture(picture: Array, suffix: str = ".png") -> bytes:
    Image.fromarray(picture).save(file := io.BytesIO(), Image.registered_extensions()[suffix.lower()], quality=95)
    return file.getvalue()


def contact_sheet(frames: Sequence[Array], columns: int) -> bytes:
    """Returns a PNG of frames as they are stored, [planes, height, width], row by row. Small ones are enlarged."""
    height, width = (max(frame.shape[axis] for frame in frames) for axis in (1, 2))
    zoom, columns = max(1, _MIN_CELL // max(height, width)), min(columns, len(frames))
    down, across = zoom * height + _GAP, zoom * width + _GAP
    sheet = np.full((-(-len(frames) // columns) * down + _GAP, columns * across + _GAP, 3), 128, np.uint8)
    for index, frame in enumerate(frames):
        planes = frame[-3:] if len(frame) % 3 == 0 else frame[-1:]
        cell = np.moveaxis(planes if planes.dtype == np.uint8 else 255 * planes, 0, -1).repeat(zoom, 0).repeat(zoom, 1)
        top, left = index // columns * down + _GAP, index % columns * across + _GAP
        sheet[top : top + cell.shape[0], left : left + cell.shape[1]] = cell
    return encode_picture(sheet)


def _to_bytes(values: Array, has_16_bits: bool) -> Array:
    """32 bits have no usual value for white, so it is the lowest usual one that no value is far above."""
    whites = (65_535,) if has_16_bits else (1, 255, 65_535)
    white = next((white for white in whites if values.max() <= 1.5 * white), values.max())
    return np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8)


def _open(path: str | os.PathLike[str]) -> Image.Image:
    if not Path(path).is_file():  # opening a pipe would wait for ever
        raise _unreadable(path, "it is not a file" if Path(path).exists() else "it does not exist")
    try:
        image = Image.open(path, formats=_FORMATS)
    except UnidentifiedImageError as error:
        raise _unreadable(path, f"it is damaged, or is none of {', '.join(_FORMATS)}") from error
    except Exception as error:
        raise _unreadable(path, error) from error
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise _unreadable(path, f"it has more than {MAX_PIXELS:,} pixels")
    return image


def _unreadable(path: str | os.PathLike[str], cause: object) -> UserError:
    return UserError(printable(f"{path} cannot be read as a picture: {str(cause).rstrip('.')}."))
