"""Requests that a caller does not wait for. An error in one is raised by the caller's next call."""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from volery.common.bucket.parts import PartWriter
from volery.common.errors import RunFailed, UserError
from volery.common.storage import Appender, WriteFailed

T = TypeVar("T")

DELAY_SECONDS = 2.0
_RECHECK_SECONDS = 1.0  # in a steady stream, the check after one part also serves as that before the next
_MAX_BUFFERED_BYTES = 16 << 20
_OUTPUT_PART_BYTES = 4 << 20


class _Delayed:
    """Calls a function in a thread after a short delay. All requests during the delay share one call."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._timer: threading.Timer | None = None
        self._error: Exception | None = None
        self._running = threading.Lock()

    def request(self) -> None:
        if self._error:
            raise self._error
        if self._timer is None:
            self._timer = threading.Timer(DELAY_SECONDS, self._call_in_thread)
            self._timer.daemon = True
            self._timer.start()

    def call_now(self) -> None:
        with self._running:
            self._function()

    def _call_in_thread(self) -> None:
        try:
            with self._running:
                self._timer = None  # a request from now on needs another call
                self._function()
        except Exception as error:  # noqa: BLE001 (the next request raises it)
            self._error = error


class DelayedRewriter:
    """A `Rewriter` that uploads only the latest content, every few seconds."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._latest = self._written = b""
        self._upload = _Delayed(self._write_latest)

    def rewrite(self, data: bytes, *, durable: bool = False) -> None:
        self._latest = data
        if durable:
            self._upload.call_now()
        else:
            self._upload.request()

    def _write_latest(self) -> None:
        if (data := self._latest) is not self._written:
            self._write(data)
            self._written = data


class BufferedAppender:
    """An `Appender` that uploads what it was given as one part: at once if it is to be durable, or else soon."""

    def __init__(
        self, writer: PartWriter, check_claim: Callable[[], None], on_close: Callable[[], None] | None
    ) -> None:
        self._writer, self._check_claim, self._on_close = writer, check_claim, on_close
        self._buffer, self._buffer_lock = bytearray(), threading.Lock()
        self._upload = _Delayed(self._upload_buffer)
        self._error: Exception | None = None
        self._checked_at = time.monotonic()

    def append(self, data: bytes, *, durable: bool = False) -> None:
        with self._buffer_lock:
            self._buffer += data
        if durable or len(self._buffer) > _MAX_BUFFERED_BYTES:
            self._upload.call_now()
        else:
            self._upload.request()

    def close(self) -> None:
        with contextlib.suppress(RunFailed, UserError):  # as on disk, what was not durable may be lost
            self._upload.call_now()
            if self._on_close:
                self._on_close()

    def _upload_buffer(self) -> None:
        if self._error:  # or there would be a gap
            raise self._error
        with self._buffer_lock:
            data, self._buffer = bytes(self._buffer), bytearray()
        if data:
            try:
                if time.monotonic() - self._checked_at > _RECHECK_SECONDS:
                    self._check_claim()
                self._writer.append(data)
                self._check_claim()  # a successor claims first and reads second, so it will find these bytes
                self._checked_at = time.monotonic()
                self._writer.merge()
            except BaseException as error:
                self._error = error if isinstance(error, Exception) else WriteFailed("an upload was interrupted.")
                raise


class BackgroundPoller(Generic[T]):
    """Calls a function in a thread, every few seconds for as long as it is itself called. Each result is given once."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._results: list[T] = []
        self._poll = _Delayed(lambda: self._results.append(function()))

    def __call__(self) -> T | None:
        self._poll.request()
        return self._results.pop(0) if self._results else None


@contextlib.contextmanager
def uploading_output(appender: Appender) -> Iterator[int]:
    """Yields the descriptor of a temporary file, and appends what is written to it.

    A pipe would not do. Once it was full, code that prints while it holds the interpreter's lock would block for ever.
    """
    ended = threading.Event()

    def upload(descriptor: int) -> None:
        position, is_last = 0, False
        with contextlib.suppress(RunFailed, UserError):
            while not is_last:
                is_last = ended.wait(DELAY_SECONDS / 2)
                while data := os.pread(descriptor, _OUTPUT_PART_BYTES, position):
                    appender.append(data, durable=True)
                    position += len(data)

    with contextlib.closing(appender), tempfile.TemporaryFile("a+b", 0) as file:
        (thread := threading.Thread(target=upload, args=(file.fileno(),), daemon=True)).start()
        try:
            yield file.fileno()
        finally:
            ended.set()
            thread.join()
