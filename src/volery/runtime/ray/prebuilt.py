"""The Ray worker that has built a run's tensor env before the run starts, and then becomes its learner."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from volery.actors.env_factory import EnvFactory, EnvInfo
from volery.common.errors import RunFailed, UserError
from volery.runtime.ray.worker import RayWorker

_QUIET_SECONDS, _CLOSE_SECONDS = 15.0, 60.0
_waiting: list[Any] = []


@contextlib.contextmanager
def built_on_worker(factory: EnvFactory, count: int, index: int, timeout_seconds: float) -> Iterator[EnvInfo]:
    worker: Any = ray.remote(RayWorker).options(num_cpus=0).remote()
    reply = worker.probe.remote(factory, count, index, {"HOME": str(Path.home())})
    try:
        if not ray.wait([reply], timeout=_QUIET_SECONDS)[0]:
            print(f"building {factory.id}", file=sys.stderr)
        result = ray.get(reply, timeout=timeout_seconds)
    except ray.exceptions.GetTimeoutError:
        raise RunFailed(
            f"{factory.id} was not built after {timeout_seconds:g} s.\n"
            "If it needs longer, raise recovery.start_seconds."
        ) from None
    except ray.exceptions.RayActorError as error:
        raise UserError(
            f"{factory.id} cannot be made: it crashed its process. `volery check` shows its output."
        ) from error
    if isinstance(result, EnvInfo) and result.is_tensor_env:
        _waiting.append(worker)
    else:
        ray.kill(worker)
    if isinstance(result, Exception):
        raise result
    try:
        yield result
    finally:
        if unused := take_worker():
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(unused.close_envs.remote(), timeout=_CLOSE_SECONDS)


def take_worker() -> Any:
    """Returns that worker's handle, once. None if there is none."""
    return _waiting.pop() if _waiting else None
