"""The environment variables that Ray is given when it is imported, started or joined."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

COMMON_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # not a URL, so the "reporting is off" report goes nowhere
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` makes workers install packages
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # or Ray before 2.56 hides the GPUs from a role that reserves none
}
WRONG_TOKEN = (
    "the token for the Ray cluster at {address} is wrong or missing.\n"
    "Put the cluster's token in RAY_AUTH_TOKEN, or the path of its file in RAY_AUTH_TOKEN_PATH.\n"
    "If the cluster has no token, set RAY_AUTH_MODE=disabled."
)


def cluster_environment() -> contextlib.AbstractContextManager[None]:
    """For joining a cluster or submitting to one: with the user's token if there is one, and otherwise without.

    Before 2.61, Ray ignores a token unless RAY_AUTH_MODE is set too. From then on, it insists on one.
    """
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        mode: str | None = "token"
    else:  # Ray's own file may be left from another cluster, so Ray decides
        mode = None if Path("~/.ray/auth_token").expanduser().exists() else "disabled"
    return environment(COMMON_SETTINGS | ({"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", mode)} if mode else {}))


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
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
