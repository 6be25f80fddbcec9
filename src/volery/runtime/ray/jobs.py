"""Running a `volery` command on a cluster, through Ray's Jobs API."""

import asyncio
import logging
import os
import shlex
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import aiohttp

from volery.common.errors import RunFailed, UserError
from volery.runtime.ray.environment import WRONG_TOKEN, cluster_environment
from volery.runtime.ray.releases import require_supported_ray
from volery.runtime.ray.uploads import runtime_env_with_code

if TYPE_CHECKING:
    from ray.job_submission import JobDetails

_STOP_SECONDS = 45  # by default Ray kills a job 3 s after asking it to stop
_RAY_LOG_LINES = ("Runtime env is setting up", "Running entrypoint for job")


class JobClient:
    """Submits jobs to a cluster's dashboard, and follows their output. Its Ray may be another release than ours."""

    def __init__(self, address: str) -> None:
        if urlsplit(address).scheme not in ("http", "https"):
            raise UserError(f"{address} is not the URL of a Ray dashboard. Write it like http://127.0.0.1:8265.")
        require_supported_ray()
        self._address = os.environ["RAY_API_SERVER_ADDRESS"] = address  # or RAY_ADDRESS would override it
        with cluster_environment():
            from ray.exceptions import AuthenticationError
            from ray.job_submission import JobSubmissionClient

            for handler in logging.getLogger("ray").handlers:
                handler.setLevel(logging.WARNING)
            try:
                self._client = JobSubmissionClient(address)
            except AuthenticationError:
                raise UserError(WRONG_TOKEN.format(address=address)) from None
            except (OSError, RuntimeError, ValueError) as error:
                raise UserError(
                    f"no Ray dashboard answers at {address}: {error}\nStart the cluster, or forward its port 8265."
                ) from error

    def submit(self, arguments: Sequence[str], *, working_dir: bool) -> str:
        """Returns the job's id."""
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS)}
        entrypoint = "exec " + shlex.join(["python3", "-P", "-m", "volery", *arguments])  # Ubuntu has no `python`
        with runtime_env_with_code(working_dir=working_dir) as runtime_env:
            try:
                job: str = self._client.submit_job(
                    entrypoint=entrypoint, runtime_env=runtime_env | {"env_vars": variables}
                )
            except (OSError, RuntimeError, ValueError) as error:
                raise UserError(
                    f"the job was not accepted: {str(error)[:500]}\n"
                    "The working directory may hold up to 100 MiB; list what to leave out in .rayignore."
                ) from error
        return job

    def follow(self, job: str, show: Callable[[str], None]) -> int:
        """Shows its output until it ends, and returns its exit status."""
        try:
            asyncio.run(self._stream(job, show))
            while not (details := self._client.get_job_info(job)).status.is_terminal():
                time.sleep(0.5)
        except (aiohttp.ClientError, OSError, RuntimeError) as error:
            raise RunFailed(f"contact with {self._address} was lost; the job {job} may still run: {error}") from error
        return _exit_status(details)

    async def _stream(self, job: str, show: Callable[[str], None]) -> None:
        async for text in self._client.tail_job_logs(job):
            for line in text.splitlines():
                if not any(own in line for own in _RAY_LOG_LINES):
                    show(line)


def _exit_status(details: "JobDetails") -> int:
    from ray.job_submission import JobStatus

    if details.status != JobStatus.FAILED:
        return 0
    if details.driver_exit_code not in (1, 2):  # so the command has not given the cause itself
        raise RunFailed(f"the job failed: {(details.message or '').partition(', last available logs')[0]}")
    return details.driver_exit_code
