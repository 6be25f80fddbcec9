"""The memory, cores and screen of this process. The only module with Linux-only calls."""

import contextlib
import ctypes
import ctypes.util
import gc
import math
import os
import platform
import resource
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_DEFAULT_GC_THRESHOLDS = gc.get_threshold()
_MEMORY_FILES = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
"""In cgroups v2 and v1: the limit, the usage, and the prefix of the statistics that include the groups below."""


def memory_bytes() -> int:
    """The memory that is free for a new run: the machine's available memory, or less under a container's limit."""
    return max(0, min([psutil.virtual_memory().available, *_free_bytes_in_cgroups()]))


def address_space_bytes() -> int | None:
    """The address space left under `ulimit -v` or `ulimit -d`, or None without a limit. Children inherit limits."""
    if sys.platform != "linux":
        return None
    used = psutil.Process().memory_info()
    limits = (
        (resource.getrlimit(resource.RLIMIT_AS)[0], used.vms),
        (resource.getrlimit(resource.RLIMIT_DATA)[0], used.data),
    )
    return min((max(0, limit - taken) for limit, taken in limits if limit != resource.RLIM_INFINITY), default=None)


def process_memory_bytes() -> int:
    """The memory that this one process can still allocate."""
    free, unmapped = memory_bytes(), address_space_bytes()
    return free if unmapped is None else min(free, unmapped)


def growth_meter() -> Callable[[], int]:
    """Returns a function that measures how much memory this process and its new children have gained since now."""
    process = psutil.Process()
    before, earlier_children = process.memory_info().rss, set(process.children(recursive=True))

    def grown() -> int:
        total = process.memory_info().rss - before
        for child in set(process.children(recursive=True)) - earlier_children:
            with contextlib.suppress(psutil.Error):
                total += child.memory_full_info().uss
        return max(0, total)

    return grown


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def cores() -> int:
    visible = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = (path.read_text().split() for path in _cgroup_files("cpu.max"))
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


def _free_bytes_in_cgroups() -> Iterator[int]:
    """Cached files count as free, as the kernel drops them before it kills anything."""
    for limit_file, usage_file, prefix in _MEMORY_FILES:
        for path in _cgroup_files(limit_file):
            if (limit := _read_or_empty(path)).isdigit():
                stats = dict(line.split() for line in _read_or_empty(path.with_name("memory.stat")).splitlines())
                cached = sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield int(limit) - max(0, int(_read_or_empty(path.with_name(usage_file)) or 0) - cached)


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroup_files(name: str) -> Iterator[Path]:
    """Yields the named file of each cgroup that holds this process, and of its ancestors, whose limits apply too."""
    if not CGROUP_MEMBERSHIP.exists():
        return
    for line in CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            if (path := CGROUP_ROOT / controller / folder / name).exists():
                yield path


def defer_gc() -> None:
    """Makes garbage collection rare until `freeze_gc`. That saves a quarter of the time of importing torch."""
    gc.set_threshold(100_000, *_DEFAULT_GC_THRESHOLDS[1:])


def freeze_gc() -> None:
    """Excludes all existing objects from garbage collection, and restores its usual frequency."""
    gc.freeze()
    gc.set_threshold(*_DEFAULT_GC_THRESHOLDS)
