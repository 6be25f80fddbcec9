"""Replaying updates as CUDA graphs. Small updates are bound by kernel launches, and a graph is one launch."""

import logging
import warnings
from collections.abc import Callable, Iterable

import torch

from volery.learner.batch import Batch, Step, Tree, Update

logger = logging.getLogger(__name__)

Execute = Callable[[Iterable[Step], Batch], list[Update]]

_TOLERANCE = 0.05  # of each tensor's change, on top of the difference between two eager rehearsals


def eager(steps: Iterable[Step], batch: Batch) -> list[Update]:
    return [step(batch) for step in steps]


def _eager_without_syncs(steps: Iterable[Step], batch: Batch) -> list[Update]:
    """Raises if a step waits for the device. That is better found here: a capture that fails leaves a mess behind."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this check a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        return eager(steps, batch)
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class Graphs:
    """One graph for each step, all reading one static batch. The next replay overwrites the tensors in an `Update`."""

    def __init__(self, steps: Iterable[Step], example: Batch, stream: torch.cuda.Stream) -> None:
        self._batch = Batch({name: column.clone() for name, column in example.columns.items()})
        self._graphs: dict[Step, tuple[torch.cuda.CUDAGraph, Update]] = {}
        for step in dict.fromkeys(steps):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._graphs[step] = graph, step(self._batch)

    def __call__(self, steps: Iterable[Step], batch: Batch) -> list[Update]:
        static = self._batch.columns
        torch._foreach_copy_(list(static.values()), [batch.columns[name] for name in static])
        updates = []
        for step in steps:
            graph, update = self._graphs[step]
            graph.replay()
            updates.append(update)
        return updates


def capture(
    plans: list[list[Step]], example: Batch, snapshot: Callable[[], Tree], restore: Callable[[Tree], None]
) -> Execute:
    """Graphs for the steps of one whole period of updates, or `eager` unless they give the results that it gives.

    The state is left as it was found.
    """
    before = snapshot()
    reversed_example = Batch({name: column.flip(0) for name, column in example.columns.items()})

    def rehearse(execute: Execute) -> Tree:
        restore(before)
        for batch in example, reversed_example:  # a graph that is blind to its input gets the second one wrong
            for steps in plans:
                execute(steps, batch)
        return snapshot()

    home, side = torch.cuda.current_stream(), torch.cuda.Stream()
    try:
        side.wait_stream(home)
        with torch.cuda.stream(side):  # this also warms up the libraries, which a capture may not do
            expected, again = rehearse(_eager_without_syncs), rehearse(eager)
        home.wait_stream(side)
        graphs = Graphs((step for steps in plans for step in steps), example, side)
        if differing := differing_tensors(before, expected, again, rehearse(graphs)):
            raise RuntimeError(f"its results differ from eager execution in {differing[0]}")
    except RuntimeError as error:
        logger.warning("the update runs eagerly, as it cannot be captured in a CUDA graph: %s", error)
        torch.cuda.set_stream(home)
        return eager
    else:
        logger.info("the update is captured in CUDA graphs, and agrees with eager execution")
        return graphs
    finally:
        restore(before)


def differing_tensors(before: Tree, expected: Tree, again: Tree, actual: Tree) -> list[str]:
    """Convolutions add in a varying order, and Adam's first steps magnify that, so eager differs from itself too."""

    def agrees(name: str) -> bool:
        change, noise, error = ((state[name] - expected[name]).norm() for state in (before, again, actual))
        return bool(error <= _TOLERANCE * change + 2 * noise)

    return [name for name, start in before.items() if start.is_floating_point() and not agrees(name)]
