"""Recording each step of an update once, and replaying it from then on: as a CUDA graph, or on a CPU as a tape.

A small update spends most of its time between its kernels: in launches on a GPU, in Python and autograd on a CPU.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import nn

from volery.learner.backend.tape import TapeRecorder
from volery.learner.batch import Batch, TensorDict, Update, UpdateStep

logger = logging.getLogger(__name__)

T = TypeVar("T")
Execute = Callable[[Iterable[UpdateStep], Batch], list[Update]]


class Recorder(Protocol):
    """A way to record a step and replay it: CUDA graphs on a GPU, or a tape on a CPU."""

    name: str
    tolerance: float
    """The error allowed in a replay, as a fraction of each tensor's change, beyond what two eager runs differ by."""
    runs_while_recording: bool

    def warming_up(self) -> contextlib.AbstractContextManager[None]: ...

    def strict(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which operations that would break a recording raise RuntimeError."""

    def record(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Returns a function that replays this one, and the tensors in which each replay leaves its result."""


def recorder_for(device: torch.device) -> Recorder:
    return CudaGraphRecorder() if device.type == "cuda" else TapeRecorder()


def eager(steps: Iterable[UpdateStep], batch: Batch) -> list[Update]:
    return [step(batch) for step in steps]


class CapturedUpdate:
    """Runs an update by replaying its recorded steps.

    Every step reads one static batch. The next replay overwrites the tensors in an `Update`.
    """

    def __init__(self, recorder: Recorder, steps: Iterable[UpdateStep], example: Batch) -> None:
        self._batch = Batch({name: column.clone() for name, column in example.columns.items()})
        self._recordings = {step: recorder.record(partial(step, self._batch)) for step in dict.fromkeys(steps)}

    def __call__(self, steps: Iterable[UpdateStep], batch: Batch) -> list[Update]:
        _copy_batch(self._batch, batch)
        updates = []
        for step in steps:
            if recording := self._recordings.get(step):
                recording[0]()
            updates.append(recording[1] if recording else step(batch))
        return updates


class CapturedAugmentation:
    """Augments batches by replaying a CUDA graph. The next call overwrites the batch that it returns."""

    def __init__(self, augment: Callable[[Batch], Batch], example: Batch) -> None:
        """Raises RuntimeError if it cannot be recorded."""
        recorder = CudaGraphRecorder()
        self._batch = Batch({name: column.clone() for name, column in example.columns.items()})
        with torch.random.fork_rng(devices=[example.reward.device]), recorder.warming_up(), recorder.strict():
            augment(self._batch)
        self._replay, self._augmented = recorder.record(partial(augment, self._batch))

    def __call__(self, batch: Batch) -> Batch:
        _copy_batch(self._batch, batch)
        self._replay()
        return self._augmented


def _copy_batch(static: Batch, batch: Batch) -> None:
    torch._foreach_copy_(list(static.columns.values()), [batch.columns[name] for name in static.columns])


def capture(
    algorithm: nn.Module,
    plans: list[list[UpdateStep]],
    example: Batch,
    snapshot: Callable[[], TensorDict],
    restore: Callable[[TensorDict], None],
) -> Execute:
    """Records the steps of one whole period of updates, and returns a function that replays them.

    Returns `eager` instead if recording fails or changes the results. The algorithm's state is left as it was.
    """
    recorder = recorder_for(example.reward.device)
    before, numbers = snapshot(), _python_numbers(algorithm)
    reversed_example = Batch({name: column.flip(0) for name, column in example.columns.items()})

    def trial_run(execute: Execute) -> TensorDict:
        restore(before)
        for batch in example, reversed_example:  # a recording that ignores its input gets the second batch wrong
            for steps in plans:
                execute(steps, batch)
        return snapshot()

    try:
        with recorder.warming_up():
            with recorder.strict():
                expected = trial_run(eager)
            if changed := [key for key, value in _python_numbers(algorithm).items() if numbers.get(key) is not value]:
                raise RuntimeError(f"it changes {type(changed[0][0]).__name__}.{changed[0][1]}, which is not a tensor")
            again = trial_run(eager)
        captured = CapturedUpdate(recorder, (step for steps in plans for step in steps), example)
        if differing := differing_tensors(before, expected, again, trial_run(captured), recorder.tolerance):
            raise RuntimeError(f"its results differ from eager execution in {differing[0]}")
    except RuntimeError as error:
        logger.warning("the update runs eagerly, as it cannot be captured in %s: %s", recorder.name, error)
        return eager
    else:
        logger.info("the update is captured in %s, and agrees with eager execution", recorder.name)
        return captured
    finally:
        restore(before)
        for (module, name), value in numbers.items():
            setattr(module, name, value)


def _python_numbers(algorithm: nn.Module) -> dict[tuple[nn.Module, str], float]:
    """Returns the modules' Python numbers. A counter among them might change results only long after the trial runs."""
    attributes = ((module, *item) for module in algorithm.modules() for item in vars(module).items())
    return {(module, name): value for module, name, value in attributes if isinstance(value, int | float)}


def differing_tensors(
    before: TensorDict, expected: TensorDict, again: TensorDict, actual: TensorDict, tolerance: float
) -> list[str]:
    """Returns the names of the tensors in `actual` that are too far from `expected`.

    `again` is a second eager run. On a GPU, convolutions add in a varying order and Adam's first steps magnify that, so
    two eager runs differ, and that much is allowed. With zero tolerance no difference is allowed at all, because it
    would hide an update that keeps state on the host.
    """

    def agrees(name: str) -> bool:
        change, noise, error = ((state[name] - expected[name]).norm() for state in (before, again, actual))
        return bool(error <= (tolerance and tolerance * change + 2 * noise))

    return [name for name, start in before.items() if start.is_floating_point() and not agrees(name)]


class CudaGraphRecorder:
    """The `Recorder` for GPUs, which captures each step as a CUDA graph."""

    name = "CUDA graphs"
    tolerance = 0.05
    runs_while_recording = False

    def __init__(self) -> None:
        self._main_stream, self._capture_stream = torch.cuda.current_stream(), torch.cuda.Stream()

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Runs on the capture stream first: libraries initialise at first use on a stream, which a capture forbids."""
        self._capture_stream.wait_stream(self._main_stream)
        try:
            with torch.cuda.stream(self._capture_stream):
                yield
        finally:
            self._main_stream.wait_stream(self._capture_stream)

    @contextlib.contextmanager
    def strict(self) -> Iterator[None]:
        """Raises if a step waits for the device. A capture that fails for that reason does not clean up after
        itself."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch calls this check a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def record(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=self._capture_stream, capture_error_mode="thread_local"):
                return graph.replay, function()
        finally:
            torch.cuda.set_stream(self._main_stream)
