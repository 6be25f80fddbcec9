"""Sampling in proportion to priority. Uniform replay is the case where every priority is 1."""

import numpy as np
from numba import njit

from volery.common.spec import Array


class SumTree:
    def __init__(self, size: int) -> None:
        self._depth = max(1, (size - 1).bit_length())
        self._nodes = np.zeros(2 << self._depth)  # node i sums 2i and 2i + 1; the root is 1
        self.leaves = self._nodes[1 << self._depth :]

    @property
    def total(self) -> float:
        return float(self._nodes[1])

    def set(self, leaves: Array, values: Array | float) -> None:
        self.leaves[leaves] = values
        _sum_upwards(self._nodes, leaves + (1 << self._depth), self._depth)

    def find(self, fractions: Array) -> Array:
        """The leaf at each fraction of the total: never one whose value is zero."""
        return _descend(self._nodes, fractions * self.total, self._depth)


# Both kernels take the whole batch one level at a time, so that its cache misses overlap.


@njit(cache=True)
def _sum_upwards(nodes: Array, at: Array, depth: int) -> None:
    for _ in range(depth):
        for i in range(len(at)):
            parent = at[i] >> 1
            nodes[parent] = nodes[2 * parent] + nodes[2 * parent + 1]  # summed afresh, so errors never build up
            at[i] = parent


@njit(cache=True)
def _descend(nodes: Array, targets: Array, depth: int) -> Array:
    at = np.empty(len(targets), np.int64)
    at[:] = 1
    for _ in range(depth):
        for i in range(len(at)):
            left = nodes[2 * at[i]]
            right = (targets[i] >= left) & (nodes[2 * at[i] + 1] > 0)  # rounding must not lead into an empty branch
            targets[i] -= left * right
            at[i] = 2 * at[i] + right
    for i in range(len(at)):
        at[i] -= 1 << depth
    return at
