"""Capture on a GPU, where a whole graph is one launch."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch

from volery.learner.batch import Batch, Step, Update


class CudaGraphs:
    name = "CUDA graphs"
    tolerance = 0.05

    def __init__(self) -> None:
        self._home, self._side = torch.cuda.current_stream(), torch.cuda.Stream()

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Libraries set themselves up at their first use on a stream, which a capture may not do."""
        self._side.wait_stream(self._home)
        try:
            with torch.cuda.stream(self._side):
                yield
        finally:
            self._home.wait_stream(self._side)

    @contextlib.contextmanager
    def strict(self) -> Iterator[None]:
        """Raises if a step waits for the device. A capture that fails on that leaves a mess behind."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch calls this check a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def record(self, step: Step, batch: Batch) -> tuple[Callable[[], None], Update]:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=self._side, capture_error_mode="thread_local"):
                return graph.replay, step(batch)
        finally:
            torch.cuda.set_stream(self._home)
