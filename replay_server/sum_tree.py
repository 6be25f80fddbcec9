"""Sampling in proportion to priority. Uniform replay is the case where every priority is 1."""

import numpy as np
from numba import njit

from volery.common.spec import Array


class SumTree:
    """A 4-ary sum tree: node i is the sum of nodes 4i to 4i + 3. The root is 1; the gaps between levels are unused."""

    def __init__(self, size: int) -> None:
        self._depth = max(1, ((size - 1).bit_length() + 1) // 2)
        self._first_leaf = 4**self._depth
        self._nodes = np.zeros(self._first_leaf + size + 3)
        self.leaves = self._nodes[self._first_leaf :]

    @property
    def total(self) -> float:
        return float(self._nodes[1])

    def set(self, leaves: Array, values: Array | float) -> None:
        self.leaves[leaves] = values
        _sum_upwards(self._nodes, leaves + self._first_leaf, self._depth)

    def find(self, fractions: Array) -> Array:
        """Returns the leaf at each fraction of the total. It never returns a leaf whose value is zero."""
        return _descend(self._nodes, fractions * self.total, self._depth)


# Both kernels take the whole batch one level at a time, so that its cache misses overlap.


@njit(inline="always")
def _children(nodes: Array, parent: int) -> tuple[float, float, float, float]:
    first = 4 * parent  # an unsigned index needs no test for being negative
    return (
        nodes[np.uint64(first)],
        nodes[np.uint64(first + 1)],
        nodes[np.uint64(first + 2)],
        nodes[np.uint64(first + 3)],
    )


@njit(cache=True)
def _sum_upwards(nodes: Array, at: Array, depth: int) -> None:
    for _ in range(depth):
        for i in range(len(at)):
            at[i] = parent = at[i] >> 2
            a, b, c, d = _children(nodes, parent)
            nodes[np.uint64(parent)] = a + b + c + d  # summed afresh, so errors never build up


@njit(cache=True)
def _descend(nodes: Array, targets: Array, depth: int) -> Array:
    at = np.ones(len(targets), np.int64)
    for _ in range(depth):
        for i in range(len(at)):
            a, b, c, d = _children(nodes, at[i])
            # Rounding must not lead past the last child that is not empty.
            past_a = (targets[i] >= a) & (b + c + d > 0)
            past_b = (targets[i] >= a + b) & (c + d > 0)
            past_c = (targets[i] >= a + b + c) & (d > 0)
            targets[i] -= a * past_a + b * past_b + c * past_c
            at[i] = 4 * at[i] + past_a + past_b + past_c
    at -= 4**depth
    return at
