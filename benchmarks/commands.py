"""Running the `volery` command, as every benchmark here does."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

VOLERY = [sys.executable, "-m", "volery"]


def with_benchmark_envs() -> dict[str, str]:
    """The environment variables with which a process can import `synthetic_envs`."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def volery(*arguments: object) -> str:
    result = subprocess.run([*VOLERY, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout


def mean_return(folder: Path, episodes: int = 100, *flags: object) -> float:
    return float(json.loads(volery("eval", folder, "--episodes", episodes, "--json", *flags))["mean_return"])


class Service:
    """A run in the background."""

    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self.folder = folder
        self._process = process

    def status(self) -> dict[str, Any]:
        """With the time at which it was written."""
        assert self._process.poll() is None, "the run has ended"
        with contextlib.suppress(FileNotFoundError), (self.folder / "status.json").open() as file:
            return json.load(file) | {"time": os.fstat(file.fileno()).st_mtime}
        return {"time": 0, "env_steps": 0, "updates": 0}

    def wait_for(self, condition: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        while not condition(status := self.status()):
            time.sleep(0.2)
        return status

    def rates(self, seconds: float) -> tuple[float, float]:
        """Steps and updates per second, from two seconds on, when any pause has worn off."""
        now = time.time()
        first = self.wait_for(lambda status: status["time"] > now + 2)
        last = self.wait_for(lambda status: status["time"] > first["time"] + seconds)
        steps, updates = ((last[key] - first[key]) / (last["time"] - first["time"]) for key in ("env_steps", "updates"))
        return steps, updates

    def rate(self, count: str, seconds: float) -> float:
        return dict(zip(("env_steps", "updates"), self.rates(seconds), strict=True))[count]

    def processes(self) -> list[psutil.Process]:
        return [root := psutil.Process(self._process.pid), *root.children(recursive=True)]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """So that something else can be timed on an idle machine."""
        with contextlib.ExitStack() as stack:
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
                    stack.callback(process.resume)
            yield


@contextlib.contextmanager
def service(*arguments: object, run_dir: str = "run") -> Iterator[Service]:
    """`volery train ARGUMENTS`, until the block ends."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [*VOLERY, "train", *map(str, arguments), "--run-dir", run_dir]
        with subprocess.Popen(command, cwd=scratch, env=with_benchmark_envs(), stdout=subprocess.DEVNULL) as process:
            try:
                yield Service(process, Path(scratch, run_dir))
            finally:
                process.terminate()
