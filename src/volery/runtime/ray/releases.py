"""The releases of Ray that Volery works with."""

import sys
from importlib import metadata

from packaging.version import Version

from volery.common.errors import UserError

OLDEST = "2.53"
NEWEST_AUDITED = "2.61"
"""The last release whose private Ray is known to stay off the network. To raise it, see docs/architecture.md."""


def require_supported_ray() -> None:
    if _minor(version := _installed()) < _minor(OLDEST):
        raise UserError(f"Volery needs Ray {OLDEST} or later, and this Python has Ray {version}. Install a newer one.")


def require_private_ray() -> None:
    """Raises UserError if a run would have to start a Ray that might not stay off the network."""
    require_supported_ray()
    if _minor(version := _installed()) > _minor(NEWEST_AUDITED) and not is_connected():
        raise UserError(
            f"Volery does not start Ray {version}: it can keep only Ray {OLDEST} to {NEWEST_AUDITED} off the network.\n"
            f"Run pip install 'ray[default]=={NEWEST_AUDITED}.*', or give --runtime inline, "
            "or start Ray yourself and give --address auto."
        )


def is_connected() -> bool:
    """Whether this process has a Ray already. It does not import Ray, which then reads its settings."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _installed() -> str:
    return str(sys.modules["ray"].__version__) if "ray" in sys.modules else metadata.version("ray")


def _minor(version: str) -> tuple[int, ...]:
    return Version(version).release[:2]
