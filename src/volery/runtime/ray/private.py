"""Starting a Ray that listens on loopback only and contacts nobody.

Left alone, a Ray head asks three cloud metadata addresses where it is, reports to its makers even that reporting is
off, and listens on the machine's network address. Stopping that takes Ray's internals. No other module may use them,
and this one refuses a release that has not been audited.
"""

import contextlib
import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from volery.common import machine
from volery.common.errors import RunFailed
from volery.runtime.ray.environment import COMMON_SETTINGS, environment
from volery.runtime.ray.reaper import new_descendants, reaper
from volery.runtime.ray.releases import require_private_ray

_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address is loopback, on Linux too
    "RAY_AUTH_MODE": "token",
    "RAY_process_group_cleanup_enabled": "1",  # a worker's children end with it
    "RAY_worker_niceness": "0",  # by default any other program would starve the roles
    "RAY_enable_metrics_collection": "0",  # nobody reads Ray's own metrics or task events here, and they cost CPU
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_LOG_MONITOR_MAX_OPEN_FILES": "16",  # or it keeps the logs of up to 100 dead workers open
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}
_TOKEN = secrets.token_hex(32)  # one for the process, however often it starts Ray
_OBJECT_STORE_BYTES = 1 << 30


@contextlib.contextmanager
def private_environment() -> Iterator[Path]:
    """The environment for starting a local Ray, and a scratch folder for it."""
    require_private_ray()
    # Under /tmp, as the path of a socket must be short, and macOS's own temporary folder is not.
    with tempfile.TemporaryDirectory(prefix="volery-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")  # in HOME, it skips the metadata probes
        home = {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}
        with environment(
            COMMON_SETTINGS | _LOCAL | home | {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}
        ):
            from ray import _raylet
            from ray._private import ray_constants

            # Ray reads these once, and the caller may have imported or used it already.
            ray_constants.ENABLE_RAY_CLUSTER = False
            _raylet.Config.initialize("")  # type: ignore[attr-defined]
            _raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]
            yield Path(scratch)


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    real_home = {"HOME": str(Path.home())}
    with private_environment() as scratch, contextlib.ExitStack() as stack:
        import ray

        # Ray would print a paragraph for each dead worker, which the supervisor reports in a line.
        stack.callback(setattr, ray._private.worker, "_worker_logs_enabled", ray._private.worker._worker_logs_enabled)
        ray._private.worker._worker_logs_enabled = False
        earlier = set(psutil.Process().children())
        try:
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
        except Exception as error:
            ray.shutdown()
            raise RunFailed(f"Ray could not be started: {error}") from error
        os.environ.update(real_home)
        stack.enter_context(reaper(scratch, new_descendants(earlier)))
        stack.callback(ray.shutdown)
        yield


def _job_config() -> Any:
    """Ray lets its workers import from the working directory. They should only if this process does."""
    from ray.job_config import JobConfig

    class SamePath(JobConfig):
        def _serialize(self) -> Any:
            here = {os.path.abspath(entry) for entry in sys.path}  # noqa: PTH100 (as Ray writes them)
            self._py_driver_sys_path = [entry for entry in self._py_driver_sys_path if entry in here]
            return super()._serialize()

    return SamePath()
