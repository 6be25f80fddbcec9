"""Starting Ray so that it listens on loopback only and contacts nobody.

Left alone, a Ray head asks three cloud metadata addresses where it is, reports to its makers even that reporting is
off, and listens on the machine's network address. These settings are Ray's internals, so its version is pinned.
"""

import contextlib
import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import psutil

from volery.common import machine
from volery.common.errors import RunFailed, UserError
from volery.runtime.ray.reaper import new_descendants, reaper

_NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # not a URL, so the "reporting is off" report goes nowhere
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` makes workers install packages
}
_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address is loopback, on Linux too
    "RAY_AUTH_MODE": "token",
    "RAY_process_group_cleanup_enabled": "1",  # a worker's children end with it
    "RAY_worker_niceness": "0",  # by default any other program would starve the roles
    "RAY_enable_metrics_collection": "0",  # nobody reads Ray's own metrics or task events here, and they cost CPU
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}
_TOKEN = secrets.token_hex(32)  # one for the process: Ray reads it once, however often it is started
_OBJECT_STORE_BYTES = 1 << 30
_CONNECT_SECONDS = 10
_IS_PRIVATE_OPEN = ContextVar("is_private_open", default=False)

WRONG_TOKEN = (
    "the token for the Ray cluster at {address} is wrong or missing.\n"
    "Put the cluster's token in RAY_AUTH_TOKEN, or the path of its file in RAY_AUTH_TOKEN_PATH."
)


def import_ray() -> None:
    """For code that needs Ray before a session. Ray reads some of its settings when it is imported."""
    with _environment(_NO_REPORTS):
        import ray  # noqa: F401


@contextlib.contextmanager
def private_environment() -> Iterator[Path]:
    """The environment for starting a local Ray, and a scratch folder for it."""
    # Under /tmp, as the path of a socket must be short, and macOS's own temporary folder is not.
    with tempfile.TemporaryDirectory(prefix="volery-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")  # in HOME, it skips the metadata probes
        home = {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}
        with _environment(_NO_REPORTS | _LOCAL | home | {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}):
            from ray._private import ray_constants

            ray_constants.ENABLE_RAY_CLUSTER = False  # read at import, and the caller may have imported Ray already
            yield Path(scratch)


@contextlib.contextmanager
def ray_session(address: str | None, runtime_env: dict[str, Any] | None = None) -> Iterator[bool]:
    """Connect to the cluster at `address`, or start a private one. Yields whether it is private."""
    real_home = {"HOME": str(Path.home())}
    if _IS_PRIVATE_OPEN.get():  # it was started early, to build the environment
        yield True
        return
    with contextlib.ExitStack() as stack:
        scratch = None if address else stack.enter_context(private_environment())
        stack.enter_context(_environment(_NO_REPORTS))
        import ray

        if ray.is_initialized():  # the caller's own cluster
            os.environ.update(real_home)
            yield False
            return
        # Ray would print a paragraph for each dead worker, which the supervisor reports in a line.
        stack.callback(setattr, ray._private.worker, "_worker_logs_enabled", ray._private.worker._worker_logs_enabled)
        ray._private.worker._worker_logs_enabled = False
        earlier = set(psutil.Process().children())
        if address:
            _refuse_if_unreachable(address)
        try:
            if scratch:
                ray.init(
                    address="local",
                    num_cpus=machine.cores(),
                    resources={"TPU": 0},  # looking for TPUs asks a metadata server
                    object_store_memory=max(80 << 20, min(_OBJECT_STORE_BYTES, machine.memory_bytes() // 8)),
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=str(scratch),
                    job_config=_job_config(),
                )
            else:
                ray.init(address=address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            ray.shutdown()
            if isinstance(error, ray.exceptions.AuthenticationError):
                raise UserError(WRONG_TOKEN.format(address=address)) from None
            if address:
                raise UserError(
                    f"the Ray cluster at {address} could not be joined: {error}\n"
                    "--address works on a node of the cluster. From elsewhere, use `volery submit`."
                ) from error
            raise RunFailed(f"Ray could not be started: {error}") from error
        os.environ.update(real_home)
        if scratch:
            stack.enter_context(reaper(scratch, new_descendants(earlier)))
        stack.callback(ray.shutdown)
        stack.callback(_IS_PRIVATE_OPEN.reset, _IS_PRIVATE_OPEN.set(scratch is not None))
        yield scratch is not None


def _job_config() -> Any:
    """Ray lets its workers import from the working directory. They should only if this process does."""
    from ray.job_config import JobConfig

    class SamePath(JobConfig):
        def _serialize(self) -> Any:
            here = {os.path.abspath(entry) for entry in sys.path}  # noqa: PTH100 (as Ray writes them)
            self._py_driver_sys_path = [entry for entry in self._py_driver_sys_path if entry in here]
            return super()._serialize()

    return SamePath()


def _refuse_if_unreachable(address: str) -> None:
    """Ray would go on trying for many minutes."""
    if "://" in address:
        raise UserError(
            f"--address takes HOST:PORT or auto, not {address}.\nFor a dashboard's URL, use `volery submit`."
        )
    host, _, port = address.rpartition(":")
    try:
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(f"no Ray head answers at {address}: {error}.\nGive its HOST:PORT, or auto.") from error


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
