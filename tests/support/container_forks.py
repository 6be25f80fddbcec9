"""A fork server for the compose stack, whose forks enter the container that asked for them. It needs root.

Only the dependencies are preloaded. Each fork imports Volery from the image, or from the copy that a job shipped.
"""

import ctypes
import importlib
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

import fork_server
from fork_server import Client

SOCKET = "/opt/fork.socket"
"""Where a container must have the server's socket."""

_SITECUSTOMIZE = f"""
import sys, fork_client
if fork_client.is_worth_forking(sys.orig_argv[1:]):
    fork_client.stand_in("{SOCKET}", sys.orig_argv[1:], prefix=sys.prefix, executable=sys.executable, path=sys.path)
"""
_CLONE_FS, _PR_SET_DUMPABLE = 0x200, 4
_libc = ctypes.CDLL(None, use_errno=True)


def serve(image, sources):
    """Starts a server for this image's Python, and gives the image the kernels that numba has cached in `sources`."""
    (packages,) = image.root.glob("opt/python/lib/*/site-packages")
    shutil.copy(fork_server.CLIENT, packages)
    (packages / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    cache = image.root / image.environment["HOME"].lstrip("/") / ".cache" / "numba" / "volery"
    cache.mkdir(parents=True)
    for folder, _, names in os.walk(sources, followlinks=True):
        for name in names:
            if name.endswith((".nbi", ".nbc")):
                shutil.copyfile(Path(folder, name), cache / name)
    for path in *cache.iterdir(), cache, *cache.parents[:2]:
        path.chmod(0o777)
    server = fork_server.ForkServer(__file__, image.environment)
    server.address.chmod(0o777)  # its folder is closed to other users
    return server


class ContainerClient(Client):
    def fork(self):
        """A process stays in the pid namespace that it was born in."""
        _enter(self.pid, "pid")
        if pid := os.fork():
            _enter(os.getpid(), "pid")
            return pid
        _libc.unshare(_CLONE_FS)  # or a thread that a library starts at a fork would bar the way into the mounts
        for kind in "net", "uts", "mnt":
            _enter(self.pid, kind)
        os.setgroups([])
        os.setgid(self.group)
        os.setuid(self.user)
        _libc.prctl(_PR_SET_DUMPABLE, 1)  # as after exec, or it could not read its own /proc
        return 0

    def set_up_python(self):
        sys.prefix = sys.exec_prefix = self.request["prefix"]
        sys.executable, sys.path[:] = self.request["executable"], self.request["path"]
        sys.path_importer_cache.clear()
        multiprocessing.set_executable(sys.executable)


def _enter(pid, kind):
    with Path(f"/proc/{pid}/ns/{kind}").open() as namespace:
        if _libc.setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"the {kind} namespace cannot be entered")


def _preload():
    from numba.core import caching

    class OneCache(caching.UserWideCacheLocator):
        """Or every node would compile every copy of Volery again."""

        @classmethod
        def get_suitable_cache_subpath(cls, _):
            return "volery"

    for name in "ray.job_submission", "ray.scripts.scripts":
        importlib.import_module(name)
    fork_server.import_everything()
    for name in [name for name in sys.modules if name.partition(".")[0] == "volery"]:
        del sys.modules[name]
    caching.CacheImpl._locator_classes = [OneCache]


if __name__ == "__main__":
    fork_server.main(_preload, ContainerClient)
