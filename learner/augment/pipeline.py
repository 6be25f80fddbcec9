"""The operations of a config, applied to every image of an observation."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from volery.common.agent import Explore
from volery.common.errors import UserError
from volery.common.picture import WHAT_AN_IMAGE_IS
from volery.common.spec import Spec
from volery.learner.augment import operations
from volery.learner.augment.config import Entry
from volery.learner.batch import Tree


class Augmentation:
    """Not a module, so nothing in it is learned or saved. The frames of a stack come out as the planes of one image."""

    def __init__(
        self,
        spec: Spec,
        entries: Sequence[Entry],
        on_targets: bool = True,
        on_acting: bool = False,
        own: Mapping[str, Sequence[Entry]] | None = None,
    ) -> None:
        """`own` replaces `entries` for some images."""
        own = own or {}
        if entries and not spec.images:
            raise UserError(
                f"algo.augment is set, by you or a preset, but the observations hold no image.\n{WHAT_AN_IMAGE_IS}"
            )
        self.is_random = any(own.get(name, entries) for name in spec.images)
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of each image afterwards."""
        self._on_targets, self._on_acting = on_targets, on_acting
        self._operations: dict[str, list[operations.Operation]] = {name: [] for name in spec.images}
        for name, leaf in spec.images.items():
            shape = (spec.stack * leaf.shape[0], *leaf.shape[1:])
            for entry in own.get(name, entries):
                operation = operations.build(entry, shape, leaf.colour)
                self._operations[name].append(operation)
                shape = operation.shape
            self.shapes[name] = shape

    def __call__(self, obs: Tree) -> Tree:
        """With a draw of its own for each sample."""
        return obs | {name: _apply(obs[name], (op.random for op in ops)) for name, ops in self._operations.items()}

    def fixed(self, obs: Tree) -> Tree:
        return obs | {name: _apply(obs[name], (op.fixed for op in ops)) for name, ops in self._operations.items()}

    def for_target(self, obs: Tree) -> Tree:
        return self(obs) if self._on_targets else self.fixed(obs)

    def for_acting(self, obs: Tree, explore: Explore | None) -> Tree:
        if explore is None or not self._on_acting:
            return self.fixed(obs)
        with torch.random.fork_rng(devices=[]):  # Kornia draws from the global generator, which is the learner's
            torch.default_generator.manual_seed(int(explore.rng.integers(2**63)))
            return self(obs)


def _apply(images: Tensor, transforms: Iterable[operations.Transform | None]) -> Tensor:
    images = images.flatten(1, -3)
    for transform in filter(None, transforms):
        images = transform(images)
    return images
