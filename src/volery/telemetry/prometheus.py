"""Serving /metrics."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from volery.common.errors import UserError
from volery.telemetry.table import Reading

_HOST = "127.0.0.1"


class Exporter(Collector):
    """A scrape gets the latest readings, and never waits for the run."""

    def __init__(self, port: int) -> None:
        self._latest: tuple[str, Sequence[Reading]] = ("", ())
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(port, addr=_HOST, registry=registry)
        except OSError as error:
            raise UserError(
                f"/metrics cannot be served on port {port}: {error.strerror}.\n"
                "Choose another --metrics-port, or leave it out to get a free one."
            ) from error
        self.url = f"http://{_HOST}:{self._server.server_port}/metrics"

    def publish(self, run: str, readings: Sequence[Reading]) -> None:
        self._latest = run, readings

    def collect(self) -> Iterator[Metric]:
        run, readings = self._latest
        for reading in readings:
            metric = reading.metric
            kind = CounterMetricFamily if metric.counter else GaugeMetricFamily
            family = kind(f"volery_{metric.name}", metric.help, labels=["run", *metric.labels])
            for labels, value in reading.values.items():
                family.add_metric([run, *labels], value)
            yield family

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
