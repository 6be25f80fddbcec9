"""A picture of what augmentation does."""

import io

import torch
from PIL import Image
from torch import Tensor

from volery.common.spec import Spec
from volery.learner.augment.fast import as_floats
from volery.learner.batch import Tree

_SAMPLES, _GAP = 8, 4


def preview_png(spec: Spec, before: Tree, after: Tree) -> bytes:
    """A row for each sample and image: the frames of its stack as stored, and then as the networks see them."""
    stacks = [
        [_frames(obs[name][sample], leaf.colour) for obs in (before, after)]
        for name, leaf in spec.images.items()
        for sample in range(min(_SAMPLES, len(before[name])))
    ]
    width = max(part.width for row in stacks for part in row) + 4 * _GAP
    height = max(part.height for row in stacks for part in row) + _GAP
    sheet = Image.new("RGB", (2 * width, len(stacks) * height), "white")
    for row, parts in enumerate(stacks):
        for column, part in enumerate(parts):
            sheet.paste(part, (column * width, row * height))
    sheet.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def _frames(stack: Tensor, colour: bool) -> Image.Image:
    """Side by side. Values beyond black and white, as after normalising, are brought back between them."""
    planes = as_floats(stack).flatten(0, -3).cpu()
    low, high = planes.min().clamp(max=0), planes.max().clamp(min=1)
    strip = torch.cat(((planes - low) / (high - low)).split(3 if colour else 1), dim=2).expand(3, -1, -1)
    return Image.fromarray((255 * strip).round().byte().permute(1, 2, 0).numpy())
