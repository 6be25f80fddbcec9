"""Connecting this process to Ray: to a cluster, to the caller's own Ray, or to a private one."""

import contextlib
import logging
import socket
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from volery.common.errors import UserError
from volery.runtime.ray.environment import WRONG_TOKEN, cluster_environment
from volery.runtime.ray.private import private_ray
from volery.runtime.ray.releases import is_connected, require_supported_ray

_CONNECT_SECONDS = 10
_IS_PRIVATE_OPEN = ContextVar("is_private_open", default=False)


@contextlib.contextmanager
def ray_session(address: str | None, runtime_env: dict[str, Any] | None = None) -> Iterator[bool]:
    """Connect to the cluster at `address`, or start a private one. Yields whether it is private."""
    require_supported_ray()
    if is_connected():  # to the caller's own Ray, or to a private one that was started early to build the environment
        yield _IS_PRIVATE_OPEN.get()
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(_joined(address, runtime_env) if address else private_ray())
        stack.callback(_IS_PRIVATE_OPEN.reset, _IS_PRIVATE_OPEN.set(not address))
        yield not address


@contextlib.contextmanager
def _joined(address: str, runtime_env: dict[str, Any] | None) -> Iterator[None]:
    _refuse_if_unreachable(address)
    with cluster_environment(), contextlib.ExitStack() as stack:
        import ray

        stack.callback(ray.shutdown)
        try:
            ray.init(address=address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
        except ray.exceptions.AuthenticationError:
            raise UserError(WRONG_TOKEN.format(address=address)) from None
        except Exception as error:
            raise UserError(
                f"the Ray cluster at {address} could not be joined: {error}\n"
                "--address works on a node of the cluster. From elsewhere, use `volery submit`."
            ) from error
        yield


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
