"""Calling one function in a Ray worker, set up as a role's would be."""

import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from volery.common.ray_job import job_address
from volery.runtime.ray.launcher import ray_session
from volery.runtime.ray.shipping import shipment

_LONGEST_SECONDS = 120


def on_a_worker(address: str | None, errand: Callable[..., str | None], *arguments: Any) -> tuple[str, str | None]:
    """The worker's host, and what went wrong: what `errand` gives, or why it gave nothing."""
    environment = {} if address else {"HOME": str(Path.home())}  # a private Ray is started with another

    def run() -> tuple[str, str | None]:
        os.environ.update(environment)
        return socket.gethostname(), errand(*arguments)

    with contextlib.ExitStack() as stack:
        shipped = stack.enter_context(shipment(working_dir=True)) if address and not job_address() else None
        stack.enter_context(ray_session(address, shipped))
        import ray

        try:
            reply = ray.remote(num_cpus=0.01, max_retries=0)(run).remote()  # some, so that no bare head takes it
            result: tuple[str, str | None] = ray.get(reply, timeout=_LONGEST_SECONDS)
        except ray.exceptions.GetTimeoutError:
            return address or socket.gethostname(), f"it gave no answer in {_LONGEST_SECONDS} s."
        except ray.exceptions.RayError as error:
            return address or socket.gethostname(), str(error).strip().splitlines()[-1]
        return result
