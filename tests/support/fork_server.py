"""A Python that imports torch, Ray and Volery once, and forks a process for each command.

Those imports are most of what a short run costs, as the supervisor, every role and Ray's own daemons all repeat them.
In a forked process `sys.executable` is fork_client.py, so the Python processes that it starts are forked too.
Tests of start-up itself (imports, namespaces, a terminal) must start a fresh Python.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import shlex
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

CLIENT = Path(__file__).with_name("fork_client.py")
RAY_SETTINGS = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}
"""Ray's agents would otherwise exit, as the raylet is not their parent."""

_VOLERY_PACKAGES = "actors", "cli", "learner", "replay_server", "runtime", "store", "supervisor"
_RAY_MODULES = (
    "ray._private.log_monitor",
    "ray.autoscaler._private.monitor",
    "ray.dashboard.agent",
    "ray.dashboard.head",
)


class ForkServer:
    """It lasts until `close`, or the end of this process."""

    def __init__(self, folder, python=(sys.executable,), env=None):
        self.address, self.python = folder / "socket", folder / "python"
        self._folder = folder
        command = [*map(str, python), "-P", __file__, str(folder)]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            env=(env or os.environ) | RAY_SETTINGS | {"OMP_NUM_THREADS": "1"},  # threads do not survive a fork
            start_new_session=True,
        )
        assert self._process.stdout.readline() == b"ready\n", "the fork server did not start"

    def forked_for(self, client_pid):
        """The pid of the process that this one stands in for, if any."""
        with contextlib.suppress(FileNotFoundError):
            return int((self._folder / str(client_pid)).readlink().name)

    def close(self):
        self._process.stdin.close()
        self._process.stdout.close()
        self._process.wait()


@functools.cache
def shared_server():
    """One for each pytest process."""
    folder = tempfile.TemporaryDirectory(prefix="fork-", dir="/tmp", ignore_cleanup_errors=True)  # a short path
    atexit.register(folder.cleanup)
    server = ForkServer(Path(folder.name))
    atexit.register(server.close)
    return server


def _preload():
    gc.disable()
    from volery.runtime.ray.launcher import private_environment

    with private_environment():  # Ray reads some of its settings when it is imported
        for name in _RAY_MODULES:
            importlib.import_module(name)
        for name in _VOLERY_PACKAGES:
            package = importlib.import_module(f"volery.{name}")
            for module in pkgutil.walk_packages(package.__path__, f"volery.{name}."):
                importlib.import_module(module.name)

    import numba
    import ray

    numba.njit(lambda: 0)()  # numba sets itself up at the first call
    ray._raylet.setproctitle("fork server")  # it must find the command line before os.environ is replaced
    gc.freeze()
    gc.enable()


def _serve(folder):
    """Returns only in a forked process, with its request."""
    python = folder / "python"
    client = shlex.join([sys.executable, "-IS", str(CLIENT), str(folder / "socket")])
    python.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    python.chmod(0o755)
    listener = socket.create_server(str(folder / "socket"), family=socket.AF_UNIX)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _fork_and_watch(connection, folder)
        connection.close()
    os._exit(0)


def _fork_and_watch(connection, folder):
    """The parent stays to pass on the client's signals, and to send it the exit status."""
    client_pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as file:
        request = json.loads(file.readline())
    if (pid := os.fork()) == 0:
        connection.close()
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        return request

    def pass_on_signals():
        with contextlib.suppress(OSError):
            while number := connection.recv(1):
                os.kill(pid, number[0])
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)  # the client has been killed

    for stream in streams:
        os.close(stream)
    with contextlib.suppress(OSError):  # a test's own process asks for many, and knows them
        (folder / str(client_pid)).symlink_to(str(pid))
    with contextlib.suppress(OSError):
        connection.send(pid.to_bytes(4))
    threading.Thread(target=pass_on_signals).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        (folder / str(client_pid)).unlink(missing_ok=True)
        connection.send(status.to_bytes(4, signed=True))
    os._exit(0)


def _run(request, python):
    """Do what a fresh `python ARGUMENTS` would."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"] | RAY_SETTINGS)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked_signals"])
    sys.executable = str(python)
    sys.modules["numpy"].random.seed()
    wanted = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    sys.path[:] = wanted + [entry for entry in sys.path if entry not in inherited]
    importlib.invalidate_caches()
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("sitecustomize")

    arguments, flags = request["arguments"], []
    while arguments[0] in ("-u", "-P"):
        flags.append(arguments.pop(0))
    if "-u" in flags or os.environ.get("PYTHONUNBUFFERED"):
        sys.stdout.reconfigure(line_buffering=True)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.modules.pop(arguments[1], None)  # or runpy warns that it is imported already
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _preload()
    _run(_serve(Path(sys.argv[1])), Path(sys.argv[1], "python"))
