"""Cleaning up a private Ray whose supervisor was killed.

Its workers then end by themselves, but its two agents would spend a minute trying to report what happened, and its
scratch folder would stay for ever.
"""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil


def new_descendants(earlier_children: set[psutil.Process]) -> list[psutil.Process]:
    """Leaves out what the earlier children have started meanwhile, such as a tracker's own service."""
    found: list[psutil.Process] = []
    for child in set(psutil.Process().children()) - earlier_children:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += child, *child.children(recursive=True)
    return found


@contextlib.contextmanager
def reaper(scratch: Path, processes: Iterable[psutil.Process]) -> Iterator[None]:
    """When this block or this process ends, however it does, these processes are killed and the folder is removed."""
    command = [sys.executable, "-P", __file__, str(scratch), *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _clean_up(scratch: str, *pids: str) -> None:
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))  # which remembers it, should its number be given out again
    sys.stdin.read()  # ends when the supervisor's side of the pipe closes
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _clean_up(*sys.argv[1:])
