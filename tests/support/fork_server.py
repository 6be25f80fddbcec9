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
import shutil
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

_VOLERY_PACKAGES = "actors", "cli", "learner", "replay_server", "runtime", "supervisor"
_RAY_MODULES = (
    "ray._private.log_monitor",
    "ray.autoscaler._private.monitor",
    "ray.dashboard.agent",
    "ray.dashboard.head",
    "ray._private.workers.default_worker",
)


class ForkServer:
    """It lasts until `close`, or the end of this process."""

    def __init__(self, script=__file__, env=os.environ):
        self._folder = Path(tempfile.mkdtemp(prefix="fork-", dir="/tmp"))  # the path of a socket must be short
        self.address, self.python = self._folder / "socket", self._folder / "python"
        client = shlex.join([sys.executable, "-IS", str(CLIENT), str(self.address)])
        self.python.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        self.python.chmod(0o755)
        self._process = subprocess.Popen(
            [sys.executable, script, self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            env=env | RAY_SETTINGS | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1"},  # threads do not survive a fork
            start_new_session=True,
        )
        assert self._process.stdout.readline() == b"ready\n", "the fork server did not start"

    def forked_for(self, client_pid):
        """The pid of the process that this one stands in for, if any."""
        with contextlib.suppress(FileNotFoundError):
            return int((self._folder / str(client_pid)).readlink().name)

    def close(self):
        with self._process:
            self._process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)


@functools.cache
def shared_server():
    """One for each pytest process."""
    server = ForkServer()
    atexit.register(server.close)
    return server


class Client:
    """One request, as the server sees it."""

    def __init__(self, connection, folder):
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid, self.user, self.group = struct.unpack("3i", credentials)
        _, self._streams, _, _ = socket.recv_fds(connection, 1, 3)
        with connection.makefile("rb") as file:
            self.request = json.loads(file.readline())
        self._connection, self._folder = connection, folder

    def fork(self):
        return os.fork()

    def watch(self, pid):
        """In the fork's parent: pass on the client's signals, and send it the exit status."""
        for stream in self._streams:
            os.close(stream)
        link = self._folder / str(self.pid)
        with contextlib.suppress(FileExistsError):  # a test's own process asks for many, and knows them
            link.symlink_to(str(pid))
        with contextlib.suppress(OSError):
            self._connection.send(pid.to_bytes(4))
        threading.Thread(target=self._pass_on_signals, args=[pid]).start()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        link.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._connection.send(status.to_bytes(4, signed=True))
        os._exit(0)

    def _pass_on_signals(self, pid):
        with contextlib.suppress(OSError):
            while number := self._connection.recv(1):
                os.kill(pid, number[0])
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)  # as the client has been

    def run(self):
        """In the fork: do what a fresh `python ARGUMENTS` would."""
        self._connection.close()
        os.setsid()
        for number, stream in enumerate(self._streams):
            os.dup2(stream, number)
            os.close(stream)
        os.chdir(self.request["cwd"])
        os.environ.clear()
        os.environ.update(self.request["env"] | RAY_SETTINGS)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.request["blocked_signals"])
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
        tempfile.tempdir = None
        sys.modules["numpy"].random.seed()
        self.set_up_python()

        arguments, flags = self.request["arguments"], []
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

    def set_up_python(self):
        sys.executable = str(self._folder / "python")
        sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        sys.modules.pop("sitecustomize", None)
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module("sitecustomize")


def import_everything():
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


def _preload():
    from volery.runtime.ray.private import private_environment

    with private_environment():  # Ray reads some of its settings when it is imported
        import_everything()


def _exit_quickly_after(run):
    """As Python exits, short of tearing down every module, which takes half a second."""
    try:
        sys.exit(run())
    except SystemExit as ending:
        if not isinstance(status := ending.code or 0, int):
            print(status, file=sys.stderr)
            status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def main(preload, client_class):
    folder = Path(sys.argv[1])
    del sys.path[0]  # a fork finds this folder only if its own PYTHONPATH says so
    gc.disable()
    preload()
    gc.freeze()
    gc.enable()
    listener = socket.create_server(str(folder / "socket"), family=socket.AF_UNIX)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    while True:
        if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
            os._exit(0)
        connection, _ = listener.accept()
        if os.fork() == 0:
            break
        connection.close()

    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    client = client_class(connection, folder)
    if pid := client.fork():
        client.watch(pid)
    else:
        _exit_quickly_after(client.run)


if __name__ == "__main__":
    main(_preload, Client)
