"""The forms in which a translator's pictures may come: a folder, a video, recorded episodes, or an array."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from volery.common.errors import UserError
from volery.common.files import printable
from volery.common.pictures import PICTURE_SUFFIXES, find_pictures, picture_size, read_picture, resized
from volery.common.spec import Array, keys_to_columns
from volery.common.user_code import import_module
from volery.demos.file import Demos, holds_demos

_VIDEO_SUFFIXES = ".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"

Size = tuple[int, int]


class Source(Protocol):
    """An ordered set of pictures."""

    count: int
    size: Size
    """The most common height and width."""

    def read(self, indices: Sequence[int], size: Size) -> Iterator[Array | UserError]:
        """Yields each picture as uint8 [height, width, 3], or why it cannot be read. Only folders take any order."""


class Folder:
    """The pictures in and below a folder."""

    def __init__(self, path: Path) -> None:
        self.root, self.paths = path, find_pictures(path)
        sizes: Counter[Size] = Counter()
        for each in self.paths[:: len(self.paths) // 200 + 1]:
            with contextlib.suppress(UserError):
                sizes[picture_size(each)] += 1
        self.count, self.size = len(self.paths), max(sizes, key=sizes.__getitem__, default=(1, 1))

    def read(self, indices: Sequence[int], size: Size) -> Iterator[Array | UserError]:
        for index in indices:
            try:
                yield read_picture(self.paths[index], size)
            except UserError as error:
                yield error


class _Frames:
    def __init__(self, frames: Array) -> None:
        """`frames` are [count, height, width, 1 or 3]."""
        self._frames, self.count, self.size = frames, len(frames), (frames.shape[1], frames.shape[2])

    def read(self, indices: Sequence[int], size: Size) -> Iterator[Array | UserError]:
        return (resized(np.broadcast_to(self._frames[index], (*self.size, 3)), size) for index in indices)


class _Video:
    def __init__(self, path: Path) -> None:
        self._path, self.size = path, (1, 1)
        self.count = sum(1 for _ in self._frames())  # a header's count is often missing or wrong

    def read(self, indices: Sequence[int], size: Size) -> Iterator[Array | UserError]:
        wanted = set(indices)
        return (resized(frame, size) for index, frame in enumerate(self._frames()) if index in wanted)

    def _frames(self) -> Iterator[Array]:
        ffmpeg = import_module("imageio_ffmpeg", "a video")
        try:
            options = ["-fps_mode", "passthrough"]  # or frames would be repeated to fill a constant rate
            with contextlib.closing(ffmpeg.read_frames(str(self._path.absolute()), output_params=options)) as frames:
                self.size = next(frames)["size"][::-1]
                yield from (np.frombuffer(frame, np.uint8).reshape(*self.size, 3) for frame in frames)
        except (OSError, RuntimeError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise UserError(printable(f"{self._path} cannot be read as a video: {cause}")) from error


def open_source(text: str, key: str | None) -> Source:
    path = Path(text).expanduser()
    if not path.is_file():
        if (path / "manifest.json").exists():
            raise UserError(f"{text} is a run. Record its frames first: volery record {text} --out frames.safetensors")
        return Folder(path)
    if (suffix := path.suffix.lower()) in _VIDEO_SUFFIXES:
        return _Video(path)
    if suffix in PICTURE_SUFFIXES:
        raise UserError(f"{text} is one picture. Name a folder of them.")
    return _Frames(_array(path) if suffix == ".npy" else _recorded(path, key))


def _array(path: Path) -> Array:
    try:
        frames: Array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as an array of frames: {error}") from error
    found = f"{frames.dtype} {list(frames.shape)}"
    frames = frames[..., None] if frames.ndim == 3 and frames.shape[2] != 3 else frames
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] not in (1, 3) or 0 in frames.shape[1:]:
        raise UserError(
            f"{path} holds {found}, but frames must be uint8 [count, height, width, 3], or grey without the 3."
        )
    return frames


def _recorded(path: Path, key: str | None) -> Array:
    if not holds_demos(path):
        kinds = f"a video ({', '.join(_VIDEO_SUFFIXES)}), a .npy file or a file of `volery record`"
        raise UserError(f"{path} is not a folder of pictures, {kinds}.")
    try:
        demos = Demos.read(path)
    except UserError as error:
        raise UserError(f"{path} is damaged: {error.__cause__}") from error
    images = [name for name, leaf in demos.spec.images.items() if leaf.dtype == "uint8"]
    if not images:
        raise UserError(f"the episodes in {path} hold no colour or grey image.")
    if len(images) > 1 and not key:
        names = ", ".join(name.removeprefix("obs/") for name in images)
        raise UserError(f"the episodes in {path} hold several images: {names}. Choose one with --key.")
    (name,) = keys_to_columns({key: None}, images, "key") if key and len(images) > 1 else images
    return np.moveaxis(demos.rows[name][:, -3 if demos.spec.images[name].colour else -1 :], 1, -1)
