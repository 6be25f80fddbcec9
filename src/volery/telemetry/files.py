"""The files in which a run records itself: metrics.jsonl, TensorBoard events and the supervisor's log."""

import contextlib
import io
import json
import logging
import socket
import struct
import time
from collections.abc import Iterator, Sequence

from PIL import Image
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from volery.common.errors import RunFailed, UserError
from volery.common.secrets import RedactingFormatter
from volery.common.storage import Storage, line_appender
from volery.telemetry.metrics import MetricValue

FORMAT = 2
_LOGGER = logging.getLogger("volery")


def as_row(metric_values: Sequence[MetricValue]) -> dict[str, float]:
    """A line of metrics.jsonl."""
    values = {each.metric.name + end: value for each in metric_values for end, value in each.series().items()}
    return {"format": FORMAT, "time": round(time.time(), 3)} | values


class MetricsWriter:
    """Appends to metrics.jsonl and TensorBoard at once, so that a kill loses nothing and a full disk is noticed."""

    def __init__(self, lines: Storage, events: Storage, epoch: int) -> None:
        self._lines = line_appender(lines)
        self._events = (events / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{epoch}").appender()
        self._write_event(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, env_steps: int, metric_values: Sequence[MetricValue], durable: bool = False) -> None:
        known = [(r.metric, suffix, value) for r in metric_values for suffix, value in r.series().items()]
        self._lines.append(json.dumps(as_row(metric_values)).encode() + b"\n", durable=durable)
        scalars = [Summary.Value(tag=m.tag + end, simple_value=value) for m, end, value in known if m.tag]
        self._write_event(Event(wall_time=time.time(), step=env_steps, summary=Summary(value=scalars)))

    def write_image(self, env_steps: int, tag: str, png: bytes) -> None:
        width, height = Image.open(io.BytesIO(png)).size
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=png)
        summary = Summary(value=[Summary.Value(tag=tag, image=image)])
        self._write_event(Event(wall_time=time.time(), step=env_steps, summary=summary))

    def close(self) -> None:
        self._lines.close()
        self._events.close()

    def _write_event(self, event: Event) -> None:
        """As a TFRecord. The library's own writer takes only a path."""
        parts = struct.pack("<Q", event.ByteSize()), event.SerializeToString()
        self._events.append(b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts))


class LogFileHandler(logging.Handler):
    """A logging handler that appends to a file in storage."""

    def __init__(self, file: Storage) -> None:
        super().__init__()
        self.setFormatter(RedactingFormatter())
        self._file = file.appender()

    def emit(self, record: logging.LogRecord) -> None:
        # A full disk is reported once, by the write that ends the run, and not by every message about it.
        with contextlib.suppress(RunFailed, UserError):
            self._file.append(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        self._file.close()
        super().close()


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    level, propagate = _LOGGER.level, _LOGGER.propagate
    _LOGGER.setLevel(logging.DEBUG)
    _LOGGER.propagate = False
    _LOGGER.addHandler(handler)
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)
        _LOGGER.setLevel(level)
        _LOGGER.propagate = propagate
        handler.close()
