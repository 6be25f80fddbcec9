"""Writing readings to metrics.jsonl and to TensorBoard's event files."""

import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from volery.common.files import writing
from volery.telemetry.table import Reading

FORMAT = 2


class History:
    """Writes as it is called, without SummaryWriter's thread, so that a kill loses nothing and a full disk is seen."""

    def __init__(self, lines: Path, events: Path, epoch: int) -> None:
        self._lines, self._events_folder = lines, events
        with writing(lines), lines.open("ab+") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):  # a lost machine or a full disk cut the last line short
                file.write(b"\n")
        with writing(events):
            self._events = EventsWriter(str(events / "events"), f".{epoch}")

    def write(self, env_steps: int, readings: Sequence[Reading]) -> None:
        known = [(r.metric, suffix, value) for r in readings for suffix, value in r.series().items()]
        row = {"format": FORMAT, "time": round(time.time(), 3)} | {m.name + end: value for m, end, value in known}
        with writing(self._lines), self._lines.open("a") as file:
            file.write(json.dumps(row) + "\n")
        scalars = [Summary.Value(tag=m.tag + end, simple_value=value) for m, end, value in known if m.tag]
        with writing(self._events_folder):
            self._events.write_event(Event(wall_time=time.time(), step=env_steps, summary=Summary(value=scalars)))
            self._events.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # every write was flushed, and has reported this already
            self._events.close()
