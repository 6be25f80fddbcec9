"""The client of fork_server.py. As a script, `fork_client.py SOCKET ARGUMENTS` stands in for `python ARGUMENTS`.

It starts once for every Ray worker, so it imports as little as it can.
"""

import json
import os
import signal
import socket
import sys

_PARENT = os.getppid()


class ForkedProcess:
    """Like `subprocess.Popen([python, *arguments], start_new_session=True)`. It is killed if this process ends."""

    def __init__(self, address, arguments, cwd, env, streams, **more):
        self.returncode = None
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.connect(str(address))
        blocked = list(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        request = {"arguments": arguments, "cwd": str(cwd), "env": dict(env), "blocked_signals": blocked}
        socket.send_fds(self._connection, [b"\0"], streams)
        self._connection.sendall(json.dumps(request | more).encode() + b"\n")
        self.pid = self._receive(None)

    def wait(self, timeout=None):
        if self.returncode is None:
            self.returncode = self._receive(timeout)
            self._connection.close()
        return self.returncode

    def poll(self):
        try:
            return self.wait(0)
        except BlockingIOError:
            return None

    def send_signal(self, number):
        try:  # noqa: SIM105
            self._connection.send(bytes([number]))
        except OSError:  # it has ended
            pass

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _receive(self, timeout):
        self._connection.settimeout(timeout)
        if not (reply := self._connection.recv(4)):
            raise ConnectionError("the fork server has ended")
        return int.from_bytes(reply, signed=True)


def is_worth_forking(arguments):
    """Only Volery's modules and Ray's scripts have much to import."""
    match [argument for argument in arguments if argument not in ("-u", "-P")]:
        case ["-m", module, *_]:
            return module.partition(".")[0] in ("volery", "ray")
        case [script, *_]:
            return "/site-packages/ray/" in script or script.endswith(("/bin/ray", "/bin/volery"))
    return False


def _end_with_parent(process):
    """A Ray worker exits once the raylet is no longer its parent, which a forked one cannot see."""
    while process.returncode is None:
        try:
            process.wait(1)
        except TimeoutError:
            if os.getppid() != _PARENT:
                process.kill()


def stand_in(address, arguments, **more):
    """Pass signals on to the forked process, and end as it does."""
    if not is_worth_forking(arguments):
        os.execv(sys.executable, [sys.executable, *arguments])
    process = ForkedProcess(address, arguments, os.getcwd(), os.environ, [0, 1, 2], **more)  # noqa: PTH109
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: process.send_signal(number))
    if any(argument.endswith("_worker.py") for argument in arguments):
        _end_with_parent(process)
    if (status := process.wait()) < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status & 255)


if __name__ == "__main__":
    stand_in(sys.argv[1], sys.argv[2:])
