"""Calling the user's callback beside the supervisor, and carrying out what it asks for."""

import inspect
import json
import logging
import queue
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from pydantic import JsonValue

from volery.common.errors import RunFailed, UserError, summarize_error
from volery.common.locations import AnyPath, storage_at, write_atomically
from volery.common.python_objects import find_object
from volery.common.secrets import redact_text
from volery.common.spec import as_array
from volery.common.user_code import import_object
from volery.runs.history import Row
from volery.runs.outputs import output_path
from volery.runs.policies import FIRST_POLICY, holds_policy
from volery.runs.status import Status
from volery.supervisor.supervisor import Supervisor

_MAX_SECONDS_BETWEEN = 1.0
_FREE_WAIT_SECONDS, _WAIT_SHARE = 0.5, 0.02

logger = logging.getLogger(__name__)


class LiveRun:
    """What a callback is given: the run's `status` and latest `metrics`, and the ways to steer it."""

    def __init__(self, status: Status, metrics: Row, runner: "CallbackRunner") -> None:
        self.status, self.metrics, self._runner = status, metrics, runner

    def stop(self) -> None:
        """Saves a checkpoint and ends the run, as `volery stop` does."""
        self._runner.requests.put(lambda supervisor: supervisor.stop("callback"))

    def set_env(self, **values: Any) -> None:
        """Sets attributes of every training environment, between two of its steps. Evaluation does not get them."""
        try:
            plain: dict[str, JsonValue] = json.loads(json.dumps(values, default=_as_list, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"set_env takes finite numbers, text, and lists, arrays or dicts of those: {error}"
            ) from None
        self._runner.requests.put(lambda supervisor: supervisor.curriculum.set(plain))

    def save_policy(self, path: AnyPath) -> None:
        """Writes the newest policy to a .safetensors file, for `volery.load_policy`. It waits for a checkpoint."""
        file = output_path(path, ".safetensors")
        if (old := storage_at(file)).exists() and not holds_policy(old):
            raise UserError(f"save_policy would overwrite {path}, which is not a policy.")
        write_atomically(file, self._runner.newest_policy())


Callback = Callable[[LiveRun], object]


def find_callback(name: str) -> Callback:
    callback: Callback = find_object(name, "callback") or import_object(name)
    if not callable(callback) or inspect.isclass(callback) or inspect.iscoroutinefunction(callback):
        raise UserError(f"the callback {name} must be a plain function or a callable object, which takes the run.")
    return callback


class CallbackRunner:
    """Makes one call at a time, in a thread. The calls that fall due meanwhile become one.

    Inline it waits a little for each call, so that a run with a quick callback still depends on its seed alone.
    """

    def __init__(self, callback: Callback, supervisor: Supervisor) -> None:
        self.requests: queue.SimpleQueue[Callable[[Supervisor], None]] = queue.SimpleQueue()
        self._callback, self._supervisor, config = callback, supervisor, supervisor.experiment.config
        self._is_deterministic = config.is_deterministic
        self._every = config.steps_per_callback
        self._thread: threading.Thread | None = None
        self._is_paused, self._has_ended = threading.Event(), threading.Event()
        self._seen: object = None
        self._is_calling = False
        self._started_at = self._called_at = time.monotonic()
        self._waited_seconds = 0.0

    def poll(self, snapshot: Callable[[], tuple[Status, Row]]) -> None:
        supervisor, now = self._supervisor, time.monotonic()
        if not (self._is_calling or supervisor.stopping) and supervisor.steps.is_known:
            seen = supervisor.position // self._every, supervisor.counters.evaluation
            if seen != self._seen or (not self._is_deterministic and now - self._called_at >= _MAX_SECONDS_BETWEEN):
                self._seen, self._called_at = seen, now
                self._call(*snapshot())
                if self._is_deterministic:
                    allowed = _FREE_WAIT_SECONDS + _WAIT_SHARE * (now - self._started_at) - self._waited_seconds
                    began = time.monotonic()
                    self._is_paused.wait(allowed)
                    self._waited_seconds += time.monotonic() - began
        self._take_requests()

    def release(self) -> None:
        """The roles have exited, so no call may wait for a checkpoint any more."""
        self._has_ended.set()

    def finish(self, status: Status, metrics: Row) -> None:
        """Makes the last call, after `release`."""
        if self._wait() and not self._supervisor.failure:
            self._call(status, metrics)
            self._wait()

    def newest_policy(self) -> bytes:
        """Runs in the callback's thread."""
        saved = threading.Event()
        self.requests.put(lambda supervisor: supervisor.checkpointer.request_soon(saved.set))
        self._is_paused.set()
        while not (self._has_ended.is_set() or saved.wait(0.05)):
            pass
        for file in map(self._supervisor.manifest.folder.policy, ("latest", FIRST_POLICY)):
            if file.exists():
                return file.read_bytes()
        raise UserError("there is no policy to save, as the run has stopped before its learner started.")

    def _call(self, status: Status, metrics: Row) -> None:
        def call() -> None:
            try:
                self._callback(LiveRun(status, metrics, self))
            except BaseException as error:  # noqa: BLE001 (sys.exit() would end only this thread)
                failure = _failure(error)
                self.requests.put(lambda supervisor: supervisor.fail(failure))
            self._is_calling = False
            self._is_paused.set()

        self._is_paused.clear()
        self._is_calling = True
        self._thread = threading.Thread(target=call, name="volery callback", daemon=True)
        self._thread.start()

    def _wait(self) -> bool:
        if self._thread:
            self._thread.join(seconds := self._supervisor.experiment.config.recovery.hang_seconds)
            if self._thread.is_alive():
                logger.warning("the callback has not returned after %g s (recovery.hang_seconds), and is left", seconds)
        self._take_requests()
        return not self._is_calling

    def _take_requests(self) -> None:
        while not self.requests.empty():
            self.requests.get()(self._supervisor)


def _failure(error: BaseException) -> RunFailed:
    frames = "".join(
        traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    )
    failure = RunFailed(redact_text(f"the callback raised {summarize_error(error)}\n\n{frames}".strip()))
    failure.__cause__ = error
    return failure


def _as_list(value: Any) -> Any:
    if (array := as_array(value)).dtype.kind not in "biufU":
        raise TypeError(f"it was given a {type(value).__name__}")
    return array.tolist()
