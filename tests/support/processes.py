"""Real runs and real servers, started and ended by the tests."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

import psutil
import pytest
import redis
from fork_client import ForkedProcess
from fork_server import shared_server
from prometheus_client.parser import text_string_to_metric_families

from volery.common import machine
from volery.common.errors import UserError
from volery.runs.folder import RunFolder
from volery.runs.status import read_status

SUPPORT = Path(__file__).parent
SOAK = bool(os.environ.get("VOLERY_SOAK"))
"""Set by benchmarks/soak.py, for each test's long form."""
CAN_FORK = sys.platform == "linux" and not SOAK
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


def _start(arguments, cwd, env, stdout, stderr, *, fresh, prefix=()):
    """`volery ARGUMENTS` in a session of its own, as it would be in a terminal."""
    arguments = ["-m", "volery", *map(str, arguments)]
    with Path(os.devnull).open() as stdin:
        if fresh or prefix or not CAN_FORK:
            command = [*map(str, prefix), sys.executable, *arguments]
            return subprocess.Popen(
                command, stdin=stdin, stdout=stdout, stderr=stderr, cwd=cwd, env=env, start_new_session=True
            )
        streams = [stream.fileno() for stream in (stdin, stdout, stderr)]
        return ForkedProcess(shared_server().address, arguments, cwd, env, streams)


def volery(*arguments, cwd=None, fresh=False):
    """Runs a command to its end: forked from the fork server, or with `fresh` in a new Python."""
    with tempfile.TemporaryFile("a+") as stdout, tempfile.TemporaryFile("a+") as stderr:
        process = _start(arguments, Path(cwd or ".").absolute(), command_environment(), stdout, stderr, fresh=fresh)
        try:
            status = process.wait(280)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


def at_work(status):
    return status.state == "running" and all(role.pid and role.waiting_on != "start-up" for role in status.roles)


def _family(pid, is_forked):
    """A process and its descendants, with those that the fork server has started for any of them."""
    children = defaultdict(list)
    for other in psutil.pids():
        with contextlib.suppress(psutil.NoSuchProcess):
            children[psutil.Process(other).ppid()].append(other)
    pids, family = [pid], set()
    while pids:
        pids += children[pid := pids.pop()]
        if is_forked and (forked := shared_server().forked_for(pid)):
            pids.append(forked)
        with contextlib.suppress(psutil.NoSuchProcess):
            family.add(psutil.Process(pid))
    return family


class Run:
    """A `volery` command in the background. With `fresh`, or a `prefix` such as strace, it is not forked."""

    def __init__(self, folder, *arguments, prefix=(), env=None, fresh=False, at=None):
        """`at` is the run's address, if it is in a bucket and not in `folder`."""
        self.folder = at or folder
        self._output = folder.with_name(f"{folder.name}-{time.monotonic_ns()}.out")
        self._seen = set()
        with self._output.open("w") as output:
            env = command_environment() | (env or {})
            self.process = _start(arguments, folder.parent, env, output, output, fresh=fresh, prefix=prefix)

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

        return wait_until(check, what, pause=0.1)

    def wait_for_progress(self, updates=20):
        """Until every role is at work, and the run has got further than it is now."""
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
        if self.process.poll() is None:
            self._seen |= _family(self.process.pid, isinstance(self.process, ForkedProcess))
        return [process for process in self._seen if not is_gone(process)]

    def process_with(self, text):
        """The process that has this text in its program's name or its title. Others may end during the search."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if text in f"{process.name()} {process.cmdline()[:1]}":
                    return process
        raise AssertionError(f"the run has no {text}")

    def scrape(self, url=None):
        """Each sample's value by its name and labels, the run's aside."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = opener.open(url or self.status().metrics_url, timeout=10).read().decode()
        return {
            (sample.name, *(value for key, value in sorted(sample.labels.items()) if key != "run")): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    def finish(self, exit_status=0, read=True):
        """Wait for the command to end by itself, and leave no process behind."""
        wait_until(lambda: not self.processes() or self.process.poll() is not None, "the run ends", pause=0.25)
        self.process.wait()
        assert self.process.returncode == exit_status, self.output
        wait_until(lambda: not self.processes(), "every process of the run is gone", 30, pause=0.25)
        return self.status() if read else None

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def counting(**kwargs):
    """With a count of actors, as the trial that would choose one would also use up faults and write in the ledger."""
    return "--actors.count", 2, "--env", "toy_envs:Counting-v0", "--env-kwargs", json.dumps(kwargs, default=str)
