"""Sharing the parts of a kernel among the learner's threads."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numba import njit, types

from volery.common.spec import Array

_SPINS = 2_000  # about a millisecond
_sched_yield = types.ExternalFunction("sched_yield", types.int32())


@njit(cache=True, nogil=True)
def _spin(counter: Array, value: int) -> None:
    """Waits a little for the counter to move on, and meanwhile lets anything else use the core."""
    for _ in range(_SPINS):
        if counter[0] != value:
            return
        _sched_yield()


class _Helpers:
    """Threads that stay awake between the kernels of an update, as waking an idle core takes longer than some do."""

    def __init__(self, count: int) -> None:
        self._count, self._pool = count, ThreadPoolExecutor(count, "kernels")
        self._round = np.zeros(1, np.int64)

    def run(self, calls: Sequence[Callable[[], None]]) -> None:
        left, number = iter(calls), int(self._round[0]) + 1
        helping = [(Future[None](), np.zeros(1, np.int64)) for _ in range(self._count)]
        for done, flag in helping:
            self._pool.submit(self._help, left, done, flag, number)
        self._round[0] = number
        for call in left:
            call()
        for done, flag in helping:
            if not done.cancel():
                _spin(flag, 0)
                done.result()

    def _help(self, left: Iterator[Callable[[], None]], done: Future[None], flag: Array, number: int) -> None:
        if done.set_running_or_notify_cancel():
            try:
                for call in left:
                    call()
                done.set_result(None)
            except Exception as error:  # noqa: BLE001 (the caller raises it)
                done.set_exception(error)
        flag[0] = 1
        _spin(self._round, number)


@functools.cache
def _helpers(count: int, process: int) -> _Helpers:
    """A forked process has none of its parent's threads."""
    return _Helpers(count)


def run_together(calls: Sequence[Callable[[], None]], threads: int) -> None:
    """Each thread takes the next call that is left, so one that gets no core holds nobody up."""
    if threads > 1:
        _helpers(threads - 1, os.getpid()).run(calls)
    else:
        for call in calls:
            call()
