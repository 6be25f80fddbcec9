"""A column of images, each compressed on its own."""

import sys

import numpy as np
import zstandard

from volery.common.spec import Array, ArraySpec

_ZSTD_LEVEL = 3
_OVERHEAD_BYTES = sys.getsizeof(b"") + 16  # of each object, with the allocator's share


class CompressedFrames:
    """A column of compressed images that replaces an array in a ring buffer. Rows that were never written are zeros.

    The first frame is every frame's dictionary, so what does not move in a scene costs almost nothing.
    """

    def __init__(self, field: ArraySpec, count: int) -> None:
        self.nbytes = 0
        self._field = field
        self._frames = np.full(count, None, object)
        self._codec: tuple[zstandard.ZstdCompressor, zstandard.ZstdDecompressor] | None = None

    def __setitem__(self, rows: slice | Array, frames: Array) -> None:
        if len(frames):
            compress = (self._codec or self._make_codec(frames[0]))[0].compress
            # Copied, as zstandard's result keeps the memory of the largest size that it could have had.
            compressed = [bytes(memoryview(compress(frame))) for frame in np.ascontiguousarray(frames)]
            self.nbytes += _total_bytes(compressed) - _total_bytes(self._frames[rows].tolist())
            self._frames[rows] = np.array(compressed, object)

    def take(self, rows: Array, axis: int = 0) -> Array:
        """Neighbouring windows share frames, and each is decompressed once."""
        unique, inverse = np.unique(rows, return_inverse=True)
        frames = self._field.zeros(len(unique))
        for frame, compressed in zip(frames.reshape(len(unique), -1), self._frames[unique].tolist(), strict=True):
            if compressed and self._codec:
                frame[:] = np.frombuffer(self._codec[1].decompress(compressed), frame.dtype)
        return frames.take(inverse, axis)

    def _make_codec(self, frame: Array) -> tuple[zstandard.ZstdCompressor, zstandard.ZstdDecompressor]:
        dictionary = zstandard.ZstdCompressionDict(frame.tobytes(), zstandard.DICT_TYPE_RAWCONTENT)
        self._codec = zstandard.ZstdCompressor(_ZSTD_LEVEL, dictionary), zstandard.ZstdDecompressor(dictionary)
        return self._codec


def _total_bytes(frames: list[bytes]) -> int:
    return sum(len(frame) + _OVERHEAD_BYTES for frame in frames if frame)
