"""Readings in Prometheus's format: served by a run, and left in its folder."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from volery.common.errors import UserError
from volery.common.storage import Readable
from volery.telemetry.table import Reading

PREFIX = "volery_"


class Server:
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
        self._server.shutdown()
        self._server.server_close()


class Exporter(Collector):
    """A scrape gets the latest readings, and never waits for the run."""

    def __init__(self, host: str, port: int) -> None:
        self._latest: tuple[str, Sequence[Reading]] = ("", ())
        self._server = Server(self, host, port, "--metrics-port")
        self.url = self._server.url

    def publish(self, run: str, readings: Sequence[Reading]) -> None:
        self._latest = run, readings

    def collect(self) -> Iterator[Family]:
        return families(*self._latest)

    def text(self) -> bytes:
        return generate_latest(self)

    def close(self) -> None:
        self._server.close()


def families(run: str, readings: Iterable[Reading]) -> Iterator[Family]:
    for reading in readings:
        metric = reading.metric
        kind = CounterMetricFamily if metric.counter else GaugeMetricFamily
        family = kind(PREFIX + metric.name, metric.help, labels=["run", *metric.labels])
        for labels, value in reading.values.items():
            family.add_metric([run, *labels], value)
        yield family


def read_families(path: Readable) -> list[Family]:
    """Nothing, if the file is missing or damaged: it is only a copy of what was served."""
    try:
        return list(text_string_to_metric_families(path.read_bytes().decode()))
    except (OSError, ValueError):
        return []
