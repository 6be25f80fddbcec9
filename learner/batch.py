"""The batch that an update takes, and the result that it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

TensorDict = dict[str, Tensor]


def is_observation(column: str) -> bool:
    return column.partition("/")[0] == "obs"


class Batch:
    """A batch of steps from replay, on the learner's device. Every column is [B, ...]."""

    def __init__(self, columns: TensorDict) -> None:
        self.columns = columns
        self.obs = {name: value for name, value in columns.items() if is_observation(name)}
        self.next_obs = self.tree("next")
        self.action = columns["action"]  # in the environment's units
        self.reward = columns["reward"]  # summed over the n-step window
        self.discount = columns["discount"]  # on the value of next_obs; zero after a terminal
        self.weight = columns["weight"]  # corrects for prioritised sampling
        self.features: Tensor | None = None
        """The encoded `obs`, without a gradient, if an earlier step of this update has left it here."""

    def tree(self, prefix: str) -> TensorDict:
        """Returns the observation whose columns have this prefix: `tree("next")` is `next_obs`."""
        return {name: self.columns[f"{prefix}_{name}"] for name in self.obs}

    def with_trees(self, **trees: TensorDict) -> "Batch":
        """Returns a batch with these observations added, each with its keyword as the prefix."""
        added = {f"{prefix}_{name}": leaf for prefix, tree in trees.items() for name, leaf in tree.items()}
        return Batch(self.columns | added)


@dataclass(frozen=True)
class Update:
    """The result of one step of an update: metrics to log, and errors for prioritised replay."""

    metrics: TensorDict = field(default_factory=dict)
    errors: Tensor | None = None
    """Each sample's error, [B], from which its priority is computed."""


UpdateStep = Callable[[Batch], Update]
"""One step of an update. It has static shapes and reads nothing back to the host, so it can be captured."""


class SequenceBatch:
    """A view of the steps that follow each sample in a batch.

    Step k is taken k steps after the sampled one, and observation k is the one that it acts on.
    """

    def __init__(self, batch: Batch) -> None:
        self._columns = batch.columns
        self._frames = batch.tree("sequence")
        self.step_mask = batch.columns["sequence_mask"]
        """[B, L]: whether step k belongs to the episode."""
        self.obs_mask = functional.pad(self.step_mask, (1, 0), value=True)
        """[B, L + 1]: whether observation k belongs to the episode. The final observation does."""
        self.actions = batch.columns["sequence_action"]
        self._stack = next(iter(self._frames.values())).shape[1] - self.step_mask.shape[1]

    def observations(self, steps: Sequence[int]) -> TensorDict:
        return {
            name: torch.cat([frames[:, step : step + self._stack] for step in steps])
            for name, frames in self._frames.items()
        }

    def windows(self, steps: Sequence[int], n_step: int, discount: float) -> tuple[Tensor, Tensor, TensorDict]:
        """Returns the n-step reward, discount and next observation that replay would return for each of `steps`."""
        step_mask, rewards, terminated = (
            torch.cat([column[:, step : step + n_step] for step in steps])
            for column in (self.step_mask, self._columns["sequence_reward"], self._columns["sequence_terminated"])
        )
        device, count, lengths = step_mask.device, len(self.step_mask), step_mask.sum(dim=1)
        samples = torch.arange(count, device=device).repeat(len(steps))
        ends = torch.cat([part + step for part, step in zip(lengths.split(count), steps, strict=True)])
        stacks = ends[:, None] + torch.arange(self._stack, device=device)
        return (
            (rewards * discount ** torch.arange(n_step, device=device)).sum(dim=1),
            discount**lengths * ~terminated.any(dim=1),
            {name: frames[samples[:, None], stacks] for name, frames in self._frames.items()},
        )
