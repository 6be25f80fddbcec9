"""Starting and ending the process of each tracker. Training never waits for one."""

import contextlib
import importlib.util
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import IO

from volery.common.errors import UserError
from volery.common.secrets import redact_text
from volery.runs.folder import RunFolder

_FINISH_SECONDS = 60.0
_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
"""Both libraries would otherwise report to their makers, whichever server is named."""
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}

logger = logging.getLogger(__name__)


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise UserError(
                f'--track {name} needs that package.\nInstall it from Volery\'s folder: pip install ".[{name}]"'
            )
    if "mlflow" in names and not os.environ.get("MLFLOW_TRACKING_URI"):
        raise UserError(
            "--track mlflow needs its server in MLFLOW_TRACKING_URI, such as http://127.0.0.1:5000.\n"
            "To resume without it, add --track none."
        )


@contextlib.contextmanager
def tracking(folder: RunFolder, names: Sequence[str]) -> Iterator[None]:
    """A tracker sends the rest and exits when its input closes, as it also does if this process is killed."""
    started = {name: _start(folder, name) for name in names}
    try:
        yield
    finally:
        deadline = time.monotonic() + _FINISH_SECONDS
        for process, _ in started.values():
            assert process.stdin
            process.stdin.close()
        for name, (process, relay) in started.items():
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(deadline - time.monotonic())
            finally:
                process.kill()
            relay.join(1)
            if process.wait():
                logger.warning("%s does not have all of this run. To send the rest: volery resume %s", name, folder)


def _start(folder: RunFolder, name: str) -> tuple[subprocess.Popen[str], threading.Thread]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "volery.telemetry.tracking.sender", name, str(folder.path)],
        env=_QUIET | _IMPATIENT | dict(os.environ),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # the libraries' messages may quote a login
        text=True,
        start_new_session=True,  # so that Ctrl-C leaves it the time to send the last rows
    )
    (relay := threading.Thread(target=_relay, args=(process.stdout,), daemon=True)).start()
    return process, relay


def _relay(lines: IO[str]) -> None:
    with lines:
        for line in lines:
            level, _, message = line.rstrip().partition(" ")
            if level.isdecimal():
                logger.log(int(level), "%s", redact_text(message))
