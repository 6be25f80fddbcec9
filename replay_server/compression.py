"""A column of images, each compressed on its own."""

import sys

import numpy as np
import zstandard

from volery.common.spec import Array, ArraySpec

_LEVEL = 3
_OVERHEAD_BYTES = sys.getsizeof(b"") + 16  # of each object, with the allocator's share


class CompressedFrames:
    """Stands in for the array of a ring's column. Rows that were never written are zeros.

    The first frame is every frame's dictionary, so what does not move in a scene costs almost nothing.
    """

    def __init__(self, field: ArraySpec, count: int) -> None:
        self.nbytes = 0
        self._field = field
        self._frames = np.full(count, None, object)
        self._codec: tuple[zstandard.ZstdCompressor, zstandard.ZstdDecompressor] | None = None

    def __setitem__(self, rows: slice | Array, frames: Array) -> None:
        if len(frames):
            compress = (self._codec or self._start(frames[0]))[0].compress
            # Copied, as zstandard's result keeps the memory of the largest size that it could have had.
            packed = [bytes(memoryview(compress(frame))) for frame in np.ascontiguousarray(frames)]
            self.nbytes += _size(packed) - _size(self._frames[rows].tolist())
            self._frames[rows] = np.array(packed, object)

    def take(self, rows: Array, axis: int = 0) -> Array:
        """Neighbouring windows share frames, and each is decompressed once."""
        unique, places = np.unique(rows, return_inverse=True)
        frames = self._field.zeros(len(unique))
        for frame, packed in zip(frames.reshape(len(unique), -1), self._frames[unique].tolist(), strict=True):
            if packed and self._codec:
                frame[:] = np.frombuffer(self._codec[1].decompress(packed), frame.dtype)
        return frames.take(places, axis)

    def _start(self, frame: Array) -> tuple[zstandard.ZstdCompressor, zstandard.ZstdDecompressor]:
        scene = zstandard.ZstdCompressionDict(frame.tobytes(), zstandard.DICT_TYPE_RAWCONTENT)
        self._codec = zstandard.ZstdCompressor(_LEVEL, scene), zstandard.ZstdDecompressor(scene)
        return self._codec


def _size(frames: list[bytes]) -> int:
    return sum(len(frame) + _OVERHEAD_BYTES for frame in frames if frame)
