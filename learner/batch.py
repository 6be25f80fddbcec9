"""What an update takes and gives."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

Tree = dict[str, Tensor]


def is_observation(column: str) -> bool:
    return column.partition("/")[0] == "obs"


class Batch:
    """Replay's columns on the learner's device, each [B, ...]."""

    def __init__(self, columns: Tree) -> None:
        self.columns = columns
        self.obs = {name: value for name, value in columns.items() if is_observation(name)}
        self.next_obs = self.tree("next")
        self.action = columns["action"]  # in the environment's units
        self.reward = columns["reward"]  # summed over the n-step window
        self.discount = columns["discount"]  # on the value of next_obs; zero after a terminal
        self.weight = columns["weight"]  # corrects for prioritised sampling

    def tree(self, prefix: str) -> Tree:
        """Another observation, from the columns whose names have this prefix."""
        return {name: self.columns[f"{prefix}_{name}"] for name in self.obs}

    def with_trees(self, **trees: Tree) -> "Batch":
        added = {f"{prefix}_{name}": leaf for prefix, tree in trees.items() for name, leaf in tree.items()}
        return Batch(self.columns | added)


@dataclass(frozen=True)
class Update:
    metrics: Tree = field(default_factory=dict)
    errors: Tensor | None = None
    """[B], from which priorities are made."""


Step = Callable[[Batch], Update]
"""A method of an algorithm. It has static shapes and reads nothing back to the host, so it can be captured."""
