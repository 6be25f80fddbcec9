"""A trained translator, and its file."""

from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, JsonValue
from torch import Tensor
from torch.nn import functional

from volery.common import tensor_file
from volery.common.errors import UserError
from volery.common.settings import JsonModel
from volery.common.spec import Array, Columns, as_array
from volery.common.storage import Readable
from volery.learner.backend.hardware import with_torch_defaults
from volery.learner.translation.algorithms import TRANSLATORS, picture_spec, to_bytes, to_signed
from volery.learner.translation.networks import MIN_SIDE

MAX_SIDE = 1024
_METADATA_KEY = "volery_translator"
_PIXELS_A_CALL = 1 << 18

Side = Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE)]


class TranslatorInfo(JsonModel):
    """The metadata of a translator's file."""

    format: Literal[2] = 2
    algorithm: Literal["cyclegan", "pix2pix"]
    algo: dict[str, JsonValue]
    size: tuple[Side, Side]
    """The height and width at which it was trained."""
    updates: int


def encode_translator(info: TranslatorInfo, weights: Columns) -> bytes:
    return tensor_file.encode(weights, {_METADATA_KEY: info.model_dump_json()})


class Translator:
    """Gives pictures the target's look or, if reversed, the source's. `volery.load_translator` returns one.

    It works at the size at which it was trained. Pictures of another size are resized to that, and back.
    """

    @with_torch_defaults
    def __init__(self, file: Readable, reverse: bool = False, device: torch.device | None = None) -> None:
        try:
            weights, metadata = tensor_file.read(file)
            if _METADATA_KEY not in metadata:
                raise ValueError("it holds something else")
            self.info = TranslatorInfo.model_validate_json(metadata[_METADATA_KEY])
            tensor_file.require_checksum(metadata, self.info.format)
            algorithm = TRANSLATORS[self.info.algorithm]
            config: Any = algorithm.Config.model_validate(self.info.algo)
            with torch.device("meta"):  # which draws no random numbers, and takes no memory whatever the file says
                generators = algorithm.make_policy(config, picture_spec(self.info.size))
            generators.load_state_dict({name: torch.tensor(x) for name, x in weights.items()}, assign=True)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"{file} is not a translator of this Volery, or is damaged: {error}") from error
        if (direction := "to_source" if reverse else "to_target") not in generators.networks:
            raise UserError(
                f"{file} was trained with --paired, so it cannot be reversed.\n"
                "Train another with --source and --target exchanged."
            )
        self._device = device or torch.device("cpu")
        self._network = generators.networks[direction].to(self._device).eval()

    def __call__(self, picture: Any) -> Array:
        """Translates uint8 [height, width, 3], or a batch of those."""
        array = as_array(picture)
        if array.dtype != np.uint8 or array.ndim not in (3, 4) or array.shape[-1] != 3 or not array.size:
            raise ValueError(f"a picture must be uint8 [height, width, 3], and not {array.dtype} {list(array.shape)}")
        return np.ascontiguousarray(np.moveaxis(self.frames(np.moveaxis(array, -1, -3), colour=True), -3, -1))

    @with_torch_defaults
    @torch.no_grad()
    def frames(self, frames: Array, colour: bool) -> Array:
        """Translates frames as they are stored, [..., planes, height, width]. Grey ones stay grey."""
        pictures = torch.from_numpy(frames.reshape(-1, 3 if colour else 1, *frames.shape[-2:]).copy())
        parts = pictures.split(max(1, _PIXELS_A_CALL // (self.info.size[0] * self.info.size[1])))
        return (
            torch.cat([self._translate(part.to(self._device)) for part in parts])
            .numpy(force=True)
            .reshape(frames.shape)
        )

    def _translate(self, pictures: Tensor) -> Tensor:
        images = self._network(_resized(to_signed(pictures), self.info.size).expand(-1, 3, -1, -1))
        images = images if pictures.shape[1] == 3 else images.mean(dim=1, keepdim=True)
        return to_bytes(_resized(images, (pictures.shape[2], pictures.shape[3])))


def _resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.shape[2:] == size:
        return images
    resized: Tensor = functional.interpolate(images, size, mode="bilinear", antialias=True)
    return resized
