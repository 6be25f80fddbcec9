"""The metrics of all the runs under one folder, wherever their supervisors are and whether or not they still live."""

import contextlib
import time
from collections.abc import Iterator
from typing import get_args

from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from volery.common.files import printable
from volery.common.locations import Location, relative_name
from volery.runs.folder import RunFolder, run_folders
from volery.runs.status import RunState, read_status
from volery.telemetry.metrics import METRICS, STATE, MetricValue
from volery.telemetry.prometheus import PREFIX, families, read_families

_ENDED_SECONDS = 24 * 3600
_ONLY_LIVE = {PREFIX + metric.name for metric in METRICS if metric.live}
_COUNTERS = {PREFIX + metric.name for metric in METRICS if metric.counter}
_MAX_STATUS_BYTES = 16 << 20

_Version = tuple[Location, int, int, int]
"""A run's folder, and the times and size by which a change to its files shows."""


def state_metric(state: RunState) -> MetricValue:
    return MetricValue(STATE, {(each,): each == state for each in get_args(RunState)})


class FolderCollector(Collector):
    """Serves every run under a folder, labelled with its path there, until a day after it has ended."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self._ended: dict[_Version, list[Family]] = {}
        """What the last scrape read from runs that had ended."""

    def collect(self) -> Iterator[Family]:
        merged: dict[str, Family] = {}
        ended: dict[_Version, list[Family]] = {}
        for folder in run_folders(self._root):
            with contextlib.suppress(Exception):  # it is being made, moved or deleted, or is damaged in any way
                for family in self._families(folder, ended):
                    if family.name not in merged:
                        merged[family.name] = Family(family.name, family.documentation, family.type)
                    merged[family.name].samples += family.samples
        self._ended = ended
        return iter(merged.values())

    def _families(self, folder: RunFolder, ended: dict[_Version, list[Family]]) -> list[Family]:
        written = folder.status.stat()
        if time.time() - written.st_mtime > _ENDED_SECONDS or written.st_size > _MAX_STATUS_BYTES:
            return []
        metrics_ns = folder.latest_metrics.stat().st_mtime_ns if folder.latest_metrics.exists() else 0
        version = folder.path, written.st_mtime_ns, written.st_size, metrics_ns
        if (found := self._ended.get(version)) is None:
            run = relative_name(folder.path, self._root) or folder.path.name
            found, is_live = _read(folder, printable(run))
            if is_live:
                return found
        ended[version] = found
        return found


def _read(folder: RunFolder, run: str) -> tuple[list[Family], bool]:
    """Returns a run's metrics, and whether it is live. The lease decides that, as a killed run writes nothing."""
    folder.refuse_special_files()
    status = read_status(folder)
    (state,) = families(run, [state_metric(status.state)])
    left_out = {state.name} if status.is_live else {state.name, *_ONLY_LIVE}
    stored = read_families(folder.latest_metrics, run)
    return [state, *(family for family in stored if family.name not in left_out and _is_ours(family))], status.is_live


def _is_ours(family: Family) -> bool:
    """A metric with another prefix or type could clash with the other runs'."""
    kind = "counter" if family.name.removesuffix("_total") in _COUNTERS else "gauge"
    return family.name.startswith(PREFIX) and family.type == kind
