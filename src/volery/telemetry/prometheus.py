"""Metrics in Prometheus's format: served by a run, and left in its folder."""

import contextlib
import functools
import re
import socket
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from volery.common.errors import UserError
from volery.common.storage import Readable
from volery.telemetry.metrics import MetricValue

PREFIX = "volery_"
_MAX_FILE_BYTES = 4 << 20
_RUN_LABEL = re.compile(r'\brun="[^"\\]*(?:\\.[^"\\]*)*"')


class MetricsServer:
    """The HTTP server of /metrics."""

    def __init__(self, collector: Collector, host: str, port: int, port_flag: str) -> None:
        registry = CollectorRegistry()
        registry.register(collector)
        try:
            self._server, _ = start_http_server(port, addr=host, registry=registry)
        except (OSError, OverflowError, UnicodeError) as error:
            raise UserError(
                f"/metrics cannot be served on {host}, port {port}: {getattr(error, 'strerror', error)}.\n"
                f"Choose another {port_flag}; 0 takes any free one."
            ) from error
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._server.server_port}/metrics"

    def close(self) -> None:
        with contextlib.suppress(OSError):  # wakes the serving thread, which looks up only every half second
            self._server.socket.shutdown(socket.SHUT_RDWR)
        self._server.shutdown()
        self._server.server_close()


class PrometheusExporter(Collector):
    """Serves one run's metrics. A scrape gets the latest values, and never waits for the run."""

    def __init__(self, host: str, port: int) -> None:
        self._latest: tuple[str, Sequence[MetricValue]] = ("", ())
        self._server = MetricsServer(self, host, port, "--metrics-port")
        self.url = self._server.url

    def publish(self, run: str, metric_values: Sequence[MetricValue]) -> None:
        self._latest = run, metric_values

    def collect(self) -> Iterator[Family]:
        return families(*self._latest)

    def text(self) -> bytes:
        return generate_latest(self)

    def close(self) -> None:
        self._server.close()


def families(run: str, metric_values: Iterable[MetricValue]) -> Iterator[Family]:
    for metric_value in metric_values:
        metric = metric_value.metric
        kind = CounterMetricFamily if metric.counter else GaugeMetricFamily
        family = kind(PREFIX + metric.name, metric.help, labels=["run", *metric.labels])
        for labels, value in metric_value.values.items():
            family.add_metric([run, *labels], value)
        yield family


def read_families(file: Readable, run: str = "") -> list[Family]:
    """Reads metrics.prom, with `run` as the run label. A missing or damaged file is only a copy, and reads as empty."""
    try:
        with file.open("rb") as opened:
            lines = opened.read(_MAX_FILE_BYTES).decode().split("\n")[:-1]
        series = [(line, "") if line.startswith("#") else line.rpartition(" ")[::2] for line in lines]
        values = iter([float(value) for _, value in series if value])
        template = "".join(f"{text} 0\n" if value else f"{text}\n" for text, value in series)
        found = []
        for parsed in _parsed(_RUN_LABEL.sub('run=""', template)):
            found.append(family := Family(parsed.name, parsed.documentation, parsed.type))
            family.samples = [Sample(each.name, each.labels | {"run": run}, next(values)) for each in parsed.samples]
    except (OSError, ValueError, LookupError, StopIteration):
        return []
    return found


@functools.lru_cache(maxsize=256)
def _parsed(template: str) -> list[Family]:
    """The parser is slow, and most runs' files differ only in the run's name and the values."""
    return list(text_string_to_metric_families(template))
