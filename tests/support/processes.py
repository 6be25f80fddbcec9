"""Real runs and real servers, started and ended by the tests."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
import redis
from prometheus_client.parser import text_string_to_metric_families

from volery.common import machine
from volery.common.errors import UserError
from volery.runs.folder import RunFolder
from volery.runs.status import read_status

SUPPORT = Path(__file__).parent
TINY = ("--algo.width", 16, "--algo.depth", 1, "--algo.batch-size", 8, "--learner.precision", "fp32")
"""A learner that costs almost nothing, for tests of everything else."""


def wait_until(condition, what, seconds=240, pause=0.05):
    """The deadline is for a busy machine, and says nothing about speed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(pause)
    return result


def require_program(name):
    if shutil.which(name) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")


def require_gl():
    if machine.headless_gl() is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("libosmesa6 is not installed")


def require_namespaces(kind):
    require_program("unshare")
    if subprocess.run(["unshare", "--map-root-user", kind, "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("this user may not make namespaces")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class RedisServer:
    def __init__(self, folder):
        require_program("redis-server")
        self.port, self.folder = free_port(), folder
        self.url = f"redis://:sesame@127.0.0.1:{self.port}"
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass", "sesame"]
        self.process = subprocess.Popen(["redis-server", *options], cwd=self.folder, stdout=subprocess.DEVNULL)
        wait_until(self._answers, "Redis answers")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def client(self):
        return redis.Redis.from_url(self.url, protocol=2)

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client().ping()  # while it loads a snapshot, that is a ConnectionError too


def command_environment():
    return os.environ | {"PYTHONPATH": str(SUPPORT)}


def volery(*arguments, cwd=None):
    command = [sys.executable, "-m", "volery", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=command_environment(), timeout=280)


class Run:
    """A `volery` command in the background, in a session of its own as it would be in a terminal."""

    def __init__(self, folder, *arguments, prefix=(), env=None):
        self.folder = folder
        self._output = folder.with_name(f"{folder.name}-{time.monotonic_ns()}.out")
        self._seen = set()
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*map(str, prefix), sys.executable, "-m", "volery", *map(str, arguments)],
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=folder.parent,
                env=command_environment() | (env or {}),
                start_new_session=True,
            )

    @property
    def output(self):
        return self._output.read_text()

    def status(self):
        with contextlib.suppress(UserError):
            return read_status(RunFolder.at(self.folder))

    def wait_for(self, condition, what):
        def check():
            assert self.process.poll() is None, f"the run ended before {what}:\n{self.output}"
            status = self.status()
            return status if status and status.is_live and condition(status) else None

        return wait_until(check, what)

    def wait_for_progress(self, updates=20):
        """Until every role is at work, and the run has got further than it is now."""

        def at_work(status):
            return status.state == "running" and all(r.pid and r.waiting_on != "start-up" for r in status.roles)

        start = self.wait_for(at_work, "every role is at work")
        return self.wait_for(
            lambda now: at_work(now) and now.env_steps > start.env_steps and now.updates >= start.updates + updates,
            "the run makes progress",
        )

    def role(self, name, index=0, status=None):
        return next(role for role in (status or self.status()).roles if (role.role, role.index) == (name, index))

    def signal_role(self, number, name, index=0):
        """Gives the process that got the signal."""
        pid = self.role(name, index).pid
        process = next(process for process in self.processes() if process.pid == pid)
        process.send_signal(number)
        return process

    def wait_for_replacement(self, process, name, index=0):
        self.wait_for(lambda now: self.role(name, index, now).pid not in (None, process.pid), f"{name} is replaced")

    def processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.process.pid)
            if self.process.poll() is None:
                self._seen |= {root, *root.children(recursive=True)}
        return [process for process in self._seen if not is_gone(process)]

    def scrape(self):
        """Each sample's value by its name and labels, the run's aside."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = opener.open(self.status().metrics_url, timeout=10).read().decode()
        return {
            (sample.name, *(value for key, value in sorted(sample.labels.items()) if key != "run")): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    def finish(self, exit_status=0):
        """Wait for the command to end by itself, and leave no process behind."""
        wait_until(lambda: not self.processes() or self.process.poll() is not None, "the run ends", pause=0.25)
        self.process.wait()
        assert self.process.returncode == exit_status, self.output
        wait_until(lambda: not self.processes(), "every process of the run is gone", 30, pause=0.25)
        return self.status()

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def counting(**kwargs):
    """With a count of actors, as the trial that would choose one would also use up faults and write in the ledger."""
    return "--actors.count", 2, "--env", "toy_envs:Counting-v0", "--env-kwargs", json.dumps(kwargs, default=str)
