"""The configured operations, applied to every image of an observation, and a preview of what they do."""

import io
from collections.abc import Iterable, Mapping, Sequence

import torch
from PIL import Image
from torch import Tensor

from volery.common.agent import Explore
from volery.common.errors import UserError
from volery.common.image import IMAGE_HELP
from volery.common.spec import Spec
from volery.learner.augment import operations
from volery.learner.augment.config import AugmentEntry
from volery.learner.augment.fast import RandomIntensity, RandomShift, as_floats
from volery.learner.batch import TensorDict

_PREVIEW_SAMPLES, _PREVIEW_GAP_PIXELS = 8, 4


class Augmentation:
    """Applies the configured operations to every image of an observation.

    It is not a module, so nothing in it is learned or saved. The frames of a stack come out as the planes of one image.
    """

    def __init__(
        self,
        spec: Spec,
        entries: Sequence[AugmentEntry],
        on_targets: bool = True,
        on_acting: bool = False,
        per_image: Mapping[str, Sequence[AugmentEntry]] | None = None,
    ) -> None:
        """`per_image` replaces `entries` for the images that it names."""
        per_image = per_image or {}
        if entries and not spec.images:
            raise UserError(
                f"algo.augment is set (by you or a preset), but the observations hold no image.\n{IMAGE_HELP}"
            )
        self.is_random = any(per_image.get(name, entries) for name in spec.images)
        self.shapes: dict[str, tuple[int, ...]] = {}
        """The shape of each image after augmentation."""
        self._on_targets, self.on_acting = on_targets, on_acting
        self._operations: dict[str, list[operations.AugmentOp]] = {name: [] for name in spec.images}
        for name, leaf in spec.images.items():
            shape = (spec.stack * leaf.shape[0], *leaf.shape[1:])
            for entry in per_image.get(name, entries):
                operation = operations.build(entry, shape, leaf.colour)
                self._operations[name].append(operation)
                shape = operation.shape
            self.shapes[name] = shape

    @property
    def is_capturable(self) -> bool:
        """Whether every operation is one of ours. Kornia's draw their parameters on the host."""
        ours = RandomShift, RandomIntensity
        return all(isinstance(op.random, ours) for ops in self._operations.values() for op in ops)

    def __call__(self, obs: TensorDict) -> TensorDict:
        """Augments each sample independently."""
        return obs | {name: _apply(obs[name], (op.random for op in ops)) for name, ops in self._operations.items()}

    def fixed(self, obs: TensorDict) -> TensorDict:
        """Applies each operation's deterministic counterpart, such as a centre crop for a random crop."""
        return obs | {name: _apply(obs[name], (op.fixed for op in ops)) for name, ops in self._operations.items()}

    def for_target(self, obs: TensorDict) -> TensorDict:
        return self(obs) if self._on_targets else self.fixed(obs)

    def for_acting(self, obs: TensorDict, explore: Explore | None) -> TensorDict:
        if explore is None or not self.on_acting:
            return self.fixed(obs)
        with torch.random.fork_rng(devices=[]):  # Kornia draws from the global generator, which is the learner's
            torch.default_generator.manual_seed(int(explore.rng.integers(2**63)))
            return self(obs)


def _apply(images: Tensor, transforms: Iterable[operations.Transform | None]) -> Tensor:
    images = images.flatten(1, -3)
    for transform in filter(None, transforms):
        images = transform(images)
    return images


def preview_png(spec: Spec, before: TensorDict, after: TensorDict) -> bytes:
    """Returns a PNG with a row for each sample and image: its frames as stored, and then as the networks see them."""
    stacks = [
        [_frame_strip(obs[name][sample], leaf.colour) for obs in (before, after)]
        for name, leaf in spec.images.items()
        for sample in range(min(_PREVIEW_SAMPLES, len(before[name])))
    ]
    width = max(part.width for row in stacks for part in row) + 4 * _PREVIEW_GAP_PIXELS
    height = max(part.height for row in stacks for part in row) + _PREVIEW_GAP_PIXELS
    sheet = Image.new("RGB", (2 * width, len(stacks) * height), "white")
    for row, parts in enumerate(stacks):
        for column, part in enumerate(parts):
            sheet.paste(part, (column * width, row * height))
    sheet.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def _frame_strip(stack: Tensor, colour: bool) -> Image.Image:
    """Lays a stack's frames side by side. Values outside [0, 1], as after normalising, are rescaled to fit."""
    planes = as_floats(stack).flatten(0, -3).cpu()
    low, high = planes.min().clamp(max=0), planes.max().clamp(min=1)
    strip = torch.cat(((planes - low) / (high - low)).split(3 if colour else 1), dim=2).expand(3, -1, -1)
    return Image.fromarray((255 * strip).round().byte().permute(1, 2, 0).numpy())
