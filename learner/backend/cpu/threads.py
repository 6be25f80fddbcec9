"""Sharing the parts of a kernel among the learner's threads.

A part takes about half a millisecond, and waking a thread that sleeps takes a good share of that. So helpers stay awake
between the kernels of an update, and one thread signals another only from compiled code: the other then finds the
interpreter's lock free, and does not sleep on that.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numba import njit, types

from volery.common.spec import Array

Kernel = Callable[[Array], None]
"""A call that releases the interpreter's lock, and then adds 1 to the counter that it is given."""

_SPINS = 2_000  # about a millisecond
_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_UNWATCHED = np.zeros(1, np.int64)


@njit(cache=True, nogil=True)
def _signal_and_spin(flag: Array, counter: Array, value: int) -> None:
    """Sets the flag, and waits a little for the counter to leave `value`. Anything else may use the core meanwhile."""
    flag[0] = 1
    for _ in range(_SPINS):
        if counter[0] != value:
            return
        _sched_yield()


class _Helpers:
    def __init__(self, count: int) -> None:
        self._count, self._pool = count, ThreadPoolExecutor(count, "kernels")
        self._round = np.zeros(1, np.int64)

    def run(self, calls: Sequence[Kernel]) -> None:
        first = next(left := iter(calls))
        helping = [(Future[None](), np.zeros(1, np.int64)) for _ in range(self._count)]
        for done, flag in helping:
            self._pool.submit(self._help, left, done, flag, int(self._round[0]) + 1)
        first(self._round)
        for call in left:
            call(_UNWATCHED)
        for done, flag in helping:
            if not done.cancel():
                _signal_and_spin(_UNWATCHED, flag, 0)
                done.result()

    def _help(self, left: Iterator[Kernel], done: Future[None], flag: Array, number: int) -> None:
        if done.set_running_or_notify_cancel():
            try:
                for call in left:
                    call(_UNWATCHED)
                done.set_result(None)
            except Exception as error:  # noqa: BLE001 (the caller raises it)
                done.set_exception(error)
        _signal_and_spin(flag, self._round, number)


@functools.cache
def _helpers(count: int, process: int) -> _Helpers:
    """A forked process has none of its parent's threads."""
    return _Helpers(count)


def run_together(calls: Sequence[Kernel], threads: int) -> None:
    """Each thread takes the next call that is left, so one that gets no core holds nobody up."""
    if threads > 1:
        _helpers(threads - 1, os.getpid()).run(calls)
    else:
        for call in calls:
            call(_UNWATCHED)
