"""From an environment's image, in whatever layout, to the frame that is stored: [planes, height, width].

Brightness is stored as bytes. Depth, of which a byte would keep too little, is float16 from 0 to 1.
`volery.learner.networks.exportable` does the same in torch, for exports.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from volery.common.settings import JsonModel

IMAGE_HELP = (
    "An image is a Box of at least 32x32, shaped [H, W], [H, W, C] or [C, H, W], whose bounds are 0 to 255, 0 to 1 or\n"
    "-1 to 1. One plane with other finite bounds is a depth image. --pixels.smallest-image 8 admits smaller ones.\n"
    'To mark a part as an image: --pixels.per-key \'{"ITS_KEY": {"range": [NEAR, FAR]}}\''
)
SMALLEST_IMAGE = 8
BRIGHTNESS_RANGES = (0, 255), (0, 1), (-1, 1)
_BRIGHTNESS_TOLERANCE = 0.01  # as a fraction of the range
_DEPTH_TOLERANCE = 10  # in multiples of the range
LUMA_THOUSANDTHS = np.array([299, 587, 114], np.float32)  # ITU-R BT.601, in numbers that float32 sums exactly


class ImageSpec(JsonModel):
    """How an environment's image is laid out and scaled, and how it is converted for storage."""

    raw_shape: tuple[int, ...]
    """The shape in which the environment returns the image."""
    channels_last: bool
    black: float
    white: float
    """The environment's values for black and for white. Values outside that range are clipped."""
    raw_colour: bool
    colour: bool
    """Whether the stored planes are red, green and blue in turn. Otherwise each is a grey image."""
    strict: bool = False
    """True if black and white are the space's bounds rather than a setting. An image outside them is then an error."""

    @property
    def raw_size(self) -> tuple[int, ...]:
        """The height and width of the image that the environment returns."""
        return self.raw_shape[-3:-1] if self.channels_last else self.raw_shape[-2:]

    def convert(self, raw: Any, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        """Returns a copy of an image, or of a batch of them, in the stored `shape` and `dtype`."""
        image = np.asarray(raw)
        batch = image.shape[: max(0, image.ndim - len(self.raw_shape))]
        if image.shape != batch + self.raw_shape:
            raise ValueError(f"the image has the shape {image.shape}, not {self.raw_shape}")
        if dtype != "uint8":  # infinity is a valid depth, and callers check the result for NaNs
            self._check_depth(image)
            image = self._scaled(image, 1)
        elif image.dtype != np.uint8 or (self.black, self.white) != (0, 255):
            if not np.isfinite(image).all():
                raise ValueError("the image holds a NaN or an infinity")
            if self.white == 255 and image.max(initial=0) <= 1 and (image % 1).any():
                raise ValueError("the image goes from 0 to 1, but its space to 255: multiply it by 255")
            self._check_brightness(image)
            image = np.rint(self._scaled(image, 255)).astype(np.uint8)
        image = np.moveaxis(image, -1, -3) if self.channels_last else image
        planes = image.reshape(-1, *image.shape[-2:])
        if planes.shape[1:] != shape[1:]:
            size = shape[2], shape[1]
            planes = np.array([Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in planes])
        if self.raw_colour and not self.colour:
            planes = np.floor((LUMA_THOUSANDTHS @ planes.reshape(-1, 3, shape[1] * shape[2]) + 500.5) / 1000)
        return np.array(planes.reshape(batch + shape), dtype, order="C")

    def _check_brightness(self, image: NDArray[Any]) -> None:
        slack = _BRIGHTNESS_TOLERANCE * (self.white - self.black)
        if self.strict and image.size and (image.min() < self.black - slack or image.max() > self.white + slack):
            raise self._out_of_range_error(image)

    def _check_depth(self, image: NDArray[Any]) -> None:
        """A sensor may report depths beyond its range. But if most of an image is far beyond it, the unit is wrong."""
        if self.strict:
            beyond = np.isfinite(image) & (image > self.white + _DEPTH_TOLERANCE * (self.white - self.black))
            if 2 * np.count_nonzero(beyond) > image.size:
                raise self._out_of_range_error(image)

    def _out_of_range_error(self, image: NDArray[Any]) -> ValueError:
        return ValueError(
            f"the image goes from {float(image.min()):g} to {float(image.max()):g}, but its space from "
            f"{self.black:g} to {self.white:g}: correct the space's bounds, or scale or clip the image"
        )

    def _scaled(self, image: NDArray[Any], top: int) -> NDArray[Any]:
        return np.clip((image.astype(np.float32) - self.black) * (top / (self.white - self.black)), 0, top)
