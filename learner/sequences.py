"""Reading the steps that follow each sample of a batch. Several steps come one after another: [steps × B, ...]."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from volery.learner.batch import Batch, Tree


class Sequences:
    """Step k is the one taken k steps after the sampled one, and observation k is what it acts on."""

    def __init__(self, batch: Batch) -> None:
        self._columns = batch.columns
        self._frames = batch.tree("sequence")
        self.taken = batch.columns["sequence_mask"]
        """[B, L]: whether step k belongs to the episode."""
        self.seen = functional.pad(self.taken, (1, 0), value=True)
        """[B, L + 1]: whether observation k does. The one after the episode's last step is its true last."""
        self.actions = batch.columns["sequence_action"]
        self._stack = next(iter(self._frames.values())).shape[1] - self.taken.shape[1]

    def observations(self, steps: Sequence[int]) -> Tree:
        return {
            name: torch.cat([frames[:, step : step + self._stack] for step in steps])
            for name, frames in self._frames.items()
        }

    def windows(self, steps: Sequence[int], n_step: int, discount: float) -> tuple[Tensor, Tensor, Tree]:
        """The reward, discount and next observation that replay would give for each of these steps."""
        taken, rewards, terminated = (
            torch.cat([column[:, step : step + n_step] for step in steps])
            for column in (self.taken, self._columns["sequence_reward"], self._columns["sequence_terminated"])
        )
        device, count, lengths = taken.device, len(self.taken), taken.sum(dim=1)
        samples = torch.arange(count, device=device).repeat(len(steps))
        ends = torch.cat([part + step for part, step in zip(lengths.split(count), steps, strict=True)])
        stacks = ends[:, None] + torch.arange(self._stack, device=device)
        return (
            (rewards * discount ** torch.arange(n_step, device=device)).sum(dim=1),
            discount**lengths * ~terminated.any(dim=1),
            {name: frames[samples[:, None], stacks] for name, frames in self._frames.items()},
        )
