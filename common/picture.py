"""From an environment's image, in whatever layout, to the frame that is stored: uint8, [planes, height, width]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from volery.common.settings import Record

WHAT_AN_IMAGE_IS = (
    "An image is a Box of at least 8x8, shaped [H, W], [H, W, C] or [C, H, W], whose bounds are 0 to 255, 0 to 1 or\n"
    "-1 to 1. With the last two, [H, W] must be at least 32x32."
)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601


class Picture(Record):
    raw_shape: tuple[int, ...]
    """As the environment gives it."""
    channels_last: bool
    black: float
    white: float
    """The environment's values for the two ends."""
    raw_colour: bool
    colour: bool
    """Whether the stored planes are red, green and blue in turn. Otherwise each is a grey image."""

    def convert(self, raw: Any, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """A copy of an image, or of a batch of them, in the stored `shape`."""
        image = np.asarray(raw)
        batch = image.shape[: max(0, image.ndim - len(self.raw_shape))]
        if image.shape != batch + self.raw_shape:
            raise ValueError(f"the image has the shape {image.shape}, not {self.raw_shape}")
        if image.dtype != np.uint8 or self.white != 255:
            if not np.isfinite(image).all():
                raise ValueError("the image holds a NaN or an infinity")
            image = np.rint(np.clip((image - self.black) * (255 / (self.white - self.black)), 0, 255)).astype(np.uint8)
        image = np.moveaxis(image, -1, -3) if self.channels_last else image
        planes = image.reshape(-1, *image.shape[-2:])
        if planes.shape[1:] != shape[1:]:
            size = shape[2], shape[1]
            planes = np.array([Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in planes])
        if self.raw_colour and not self.colour:
            planes = np.rint(_LUMA @ planes.reshape(-1, 3, shape[1] * shape[2]))
        return np.array(planes.reshape(batch + shape), np.uint8, order="C")
