"""The memory, cores and screen of this process. The only module with Linux-only calls."""

import ctypes
import ctypes.util
import math
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def memory_bytes() -> int:
    """What is free for a new run: the machine's available memory, or less under a container's limit."""
    limits = (int(text) for text in _cgroup_values("memory.max", "memory.limit_in_bytes") if text.isdigit())
    return min([psutil.virtual_memory().available, *limits])


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def cores() -> int:
    visible = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = (text.split() for text in _cgroup_values("cpu.max"))
    return min([visible, *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit())])


def keep_freed_memory() -> None:
    """Stop glibc from handing temporaries and old weights back to the kernel, only to fault the next ones in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def has_screen() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def headless_gl() -> str | None:
    """MuJoCo's name for the best installed way to render without a screen. Without a GPU, EGL may find no device."""
    libraries = ["EGL", "OSMesa"] if Path("/dev/nvidiactl").exists() else ["OSMesa", "EGL"]
    return next((library.lower() for library in libraries if ctypes.util.find_library(library)), None)


def _cgroup_values(*names: str) -> Iterator[str]:
    """The named files of each cgroup that holds this process, and of its ancestors, whose limits apply too."""
    if not CGROUP_MEMBERSHIP.exists():
        return
    for line in CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            for name in names:
                if (path := CGROUP_ROOT / controller / folder / name).exists():
                    yield path.read_text().strip()
