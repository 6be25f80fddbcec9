"""From an environment's image, in whatever layout, to the frame that is stored: [planes, height, width].

Brightness is stored as bytes. Depth, of which a byte would keep too little, is float16 from 0 to 1.
`volery.learner.networks.raw` does the same in torch, for exports.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from volery.common.settings import Record

WHAT_AN_IMAGE_IS = (
    "An image is a Box of at least 8x8, shaped [H, W], [H, W, C] or [C, H, W], whose bounds are 0 to 255, 0 to 1 or\n"
    "-1 to 1. With the last two, [H, W] must be at least 32x32. One plane of that size with other finite bounds is\n"
    'a depth image. To say so yourself: --pixels.per-key \'{"ITS_KEY": {"range": [NEAR, FAR]}}\''
)
LUMA_THOUSANDTHS = np.array([299, 587, 114], np.float32)  # ITU-R BT.601, in numbers that float32 sums exactly


class Picture(Record):
    raw_shape: tuple[int, ...]
    """As the environment gives it."""
    channels_last: bool
    black: float
    white: float
    """The environment's values for the two ends. What lies beyond them is clipped."""
    raw_colour: bool
    colour: bool
    """Whether the stored planes are red, green and blue in turn. Otherwise each is a grey image."""

    def convert(self, raw: Any, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        """A copy of an image, or of a batch of them, in the stored `shape` and `dtype`."""
        image = np.asarray(raw)
        batch = image.shape[: max(0, image.ndim - len(self.raw_shape))]
        if image.shape != batch + self.raw_shape:
            raise ValueError(f"the image has the shape {image.shape}, not {self.raw_shape}")
        if dtype != "uint8":  # infinitely far is a depth, and a NaN is found in the result
            image = self._scaled(image, 1)
        elif image.dtype != np.uint8 or (self.black, self.white) != (0, 255):
            if not np.isfinite(image).all():
                raise ValueError("the image holds a NaN or an infinity")
            if self.white == 255 and image.max(initial=0) <= 1 and (image % 1).any():
                raise ValueError("the image goes from 0 to 1, but its space to 255: multiply it by 255")
            image = np.rint(self._scaled(image, 255)).astype(np.uint8)
        image = np.moveaxis(image, -1, -3) if self.channels_last else image
        planes = image.reshape(-1, *image.shape[-2:])
        if planes.shape[1:] != shape[1:]:
            size = shape[2], shape[1]
            planes = np.array([Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in planes])
        if self.raw_colour and not self.colour:
            planes = np.floor((LUMA_THOUSANDTHS @ planes.reshape(-1, 3, shape[1] * shape[2]) + 500.5) / 1000)
        return np.array(planes.reshape(batch + shape), dtype, order="C")

    def _scaled(self, image: NDArray[Any], top: int) -> NDArray[Any]:
        return np.clip((image.astype(np.float32) - self.black) * (top / (self.white - self.black)), 0, top)
