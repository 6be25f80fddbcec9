"""Calling a function now or in a thread, with the same kind of result."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start_call(function: Callable[[], T], in_thread: bool) -> Future[T]:
    """Unlike an executor's, the thread does not keep the process from exiting."""
    result: Future[T] = Future()

    def call() -> None:
        try:
            result.set_result(function())
        except Exception as error:  # noqa: BLE001 (the caller finds it in the future)
            result.set_exception(error)

    if in_thread:
        threading.Thread(target=call, daemon=True).start()
    else:
        call()
    return result
