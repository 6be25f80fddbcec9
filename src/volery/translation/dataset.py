"""The pictures that a translator trains on. They are read and checked once, and then kept in the run folder."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from volery.common import machine, tensor_file
from volery.common.errors import UserError
from volery.common.files import printable
from volery.common.spec import Array
from volery.common.storage import Readable
from volery.learner.translation.networks import MIN_SIDE
from volery.translation.config import MIN_PICTURES, TranslationConfig
from volery.translation.sources import Folder, Size, Source, open_source

_USUAL_MAX_SIDE, _NAMED, _SAMPLE, _NOISE_LEVELS = 256, 10, 201, 12
_COPIES = 4  # while the pictures are written to the run folder

logger = logging.getLogger(__name__)


class Dataset(NamedTuple):
    """Each side is uint8 [count, 3, height, width]. If they are paired, a pair has the same index."""

    source: Array
    target: Array

    @property
    def size(self) -> Size:
        return self.source.shape[2], self.source.shape[3]

    def backgrounds(self) -> Array:
        """Of each side, uint8 [2, 3, height, width]."""
        return np.stack([_background(_sample(side)) for side in self])

    def fixed_backgrounds(self) -> int:
        """On how many sides most pixels are as in the background, but for a camera's noise."""
        return sum(
            bool(np.mean(np.abs(_sample(side).astype(np.int16) - background).max(axis=1) <= _NOISE_LEVELS) > 0.5)
            for side, background in zip(self, self.backgrounds(), strict=True)
        )

    def encode(self) -> bytes:
        return tensor_file.encode(self._asdict(), {"format": "2"})

    @classmethod
    def read(cls, file: Readable) -> Self:
        try:
            sides, metadata = tensor_file.read(file)
            tensor_file.require_checksum(metadata, 2)
            return cls(**sides)
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{file} is missing or damaged: {error}\nRestore it from a copy.") from error


def load_dataset(config: TranslationConfig) -> Dataset:
    """Raises UserError for too few pictures or unmatched pairs. Unreadable files are named in a warning."""
    names = config.source, config.target
    sources = [open_source(name, config.key) for name in names]
    for name, source in zip(names, sources, strict=True):
        _require_enough(name, source.count)
    size = (config.size, config.size) if config.size else _training_size(sources[0].size)
    orders = _pair_up(names, *sources) if config.paired else [range(source.count) for source in sources]
    chosen = [spread_over(order, config.max_pictures) for order in orders]
    if (needed := _COPIES * 3 * math.prod(size) * sum(map(len, chosen))) > machine.memory_bytes():
        raise UserError(f"these pictures would need {needed / 1e9:,.0f} GB of memory. Lower --size or --max-pictures.")
    sides = [_read(*each, size) for each in zip(names, sources, chosen, strict=True)]
    if config.paired:
        sides = [(pictures, sides[0][1] & sides[1][1]) for pictures, _ in sides]
    for name, source, (_, is_usable) in zip(names, sources, sides, strict=True):
        _require_enough(name, int(is_usable.sum()))
        if source.count > len(is_usable):
            logger.info("taking %s of the %s pictures in %s (--max-pictures)", len(is_usable), source.count, name)
    return Dataset(*(pictures[is_usable] for pictures, is_usable in sides))


def _training_size(size: Size) -> Size:
    scale = min(1, _USUAL_MAX_SIDE / max(size))
    return max(round(scale * size[0]), MIN_SIDE), max(round(scale * size[1]), MIN_SIDE)


def spread_over(indices: Sequence[int], most: int) -> list[int]:
    """A random one from each of `most` equal parts. At even steps, all could be from the same moment of an episode."""
    edges = np.arange((count := min(len(indices), most)) + 1) * len(indices) // count
    return [indices[each] for each in np.random.default_rng(0).integers(edges[:-1], edges[1:])]


def _background(pictures: Array) -> Array:
    """The median picture, but with each colour weighted by how common it is in the plain median.

    Otherwise a thing that mostly rests in one place, as under a policy that has failed, would count as background.
    """

    def bins(images: Array) -> Array:
        return np.asarray(np.ravel_multi_index(tuple(np.moveaxis(images >> 5, -3, 0)), (8, 8, 8)))

    plain = np.median(pictures, axis=0).astype(np.uint8)
    weights = (1 + np.bincount(bins(plain).ravel(), minlength=8**3).astype(np.float32))[bins(pictures)]
    planes = (np.quantile(pictures[:, n], 0.5, axis=0, weights=weights, method="inverted_cdf") for n in range(3))
    return np.stack(list(planes)).astype(np.uint8)


def _sample(pictures: Array) -> Array:
    return pictures[spread_over(range(len(pictures)), _SAMPLE)]


def _read(name: str, source: Source, indices: list[int], size: Size) -> tuple[Array, Array]:
    """Returns the pictures, and for each whether it could be read."""
    pictures, is_read, problems = np.zeros((len(indices), 3, *size), np.uint8), np.zeros(len(indices), bool), []
    for row, picture in enumerate(source.read(indices, size)):
        if isinstance(picture, UserError):
            problems.append(str(picture))
        else:
            pictures[row], is_read[row] = np.moveaxis(picture, -1, 0), True
    if problems:
        logger.warning("%d of the pictures in %s are left out:%s", len(problems), name, _listed(problems))
    return pictures, is_read


def _pair_up(names: tuple[str, str], source: Source, target: Source) -> list[Sequence[int]]:
    if isinstance(source, Folder) and isinstance(target, Folder):
        ours, theirs = _by_name(source), _by_name(target)
        alone = [source.paths[ours[name]] for name in ours if name not in theirs]
        if alone := alone + [target.paths[theirs[name]] for name in theirs if name not in ours]:
            raise UserError(f"--paired needs each name in both folders, but these have no partner:{_listed(alone)}")
        return [list(ours.values()), [theirs[name] for name in ours]]
    if isinstance(source, Folder) or isinstance(target, Folder):
        raise UserError("--paired matches a folder only with another folder, by name. Save the frames as pictures.")
    if source.count != target.count:
        raise UserError(
            f"--paired matches frames by their order, but {names[0]} has {source.count:,} and {names[1]} has "
            f"{target.count:,}."
        )
    return [range(source.count)] * 2


def _by_name(folder: Folder) -> dict[Path, int]:
    found: dict[Path, int] = {}
    for index, path in enumerate(folder.paths):
        if (first := found.setdefault(path.relative_to(folder.root).with_suffix(""), index)) != index:
            raise UserError(printable(f"--paired matches by name, but {folder.paths[first]} and {path} have the same."))
    return found


def _require_enough(name: str, count: int) -> None:
    if count < MIN_PICTURES:
        raise UserError(
            f"{name} has {count} usable picture{'s' * (count != 1)}, and a translator needs at least {MIN_PICTURES}.\n"
            "A few hundred give a better one."
        )


def _listed(items: Sequence[object]) -> str:
    more = f"\nand {len(items) - _NAMED:,} more" * (len(items) > _NAMED)
    return "".join(f"\n{printable(str(item))}" for item in items[:_NAMED]) + more
