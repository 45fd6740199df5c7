"""Prometheus metrics. Labels are served models' names, versions and status codes, never a client's text."""

from collections.abc import Callable, Iterable

import prometheus_client as prometheus
from prometheus_client.registry import Collector

from attnpolicy.errors import InputError

SECONDS = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 5)
BATCHES = (1, 2, 4, 8, 16, 32, 64, 256)

prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.steps = prometheus.Counter(
            "attnpolicy_steps", "Frames, by outcome.", ["model", "outcome"], registry=registry
        )
        self.seconds = prometheus.Histogram(
            "attnpolicy_request_seconds", "From reading to answering.", ["model"], buckets=SECONDS, registry=registry
        )
        self.batches = prometheus.Histogram(
            "attnpolicy_batch_size", "Frames in a run of the model.", ["model"], buckets=BATCHES, registry=registry
        )
        self.refusals = prometheus.Counter("attnpolicy_refusals", "Calls refused.", ["code"], registry=registry)
        self.reloads = prometheus.Counter(
            "attnpolicy_reloads", "Changed files, loaded or refused.", ["model", "result"], registry=registry
        )
        self.models = prometheus.Gauge(
            "attnpolicy_model_info", "Each model's newest version.", ["model", "version", "provider"], registry=registry
        )
        self.streams = prometheus.Gauge("attnpolicy_streams", "Open streams.", registry=registry)
        self.episodes = prometheus.Gauge("attnpolicy_episodes", "Episodes and sequences held.", registry=registry)


class _Collected(Collector):
    def __init__(self, collect: Callable[[], Iterable[prometheus.Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterable[prometheus.Metric]:
        return self._collect()


def publish(collect: Callable[[], Iterable[prometheus.Metric]], host: str, port: int) -> str:
    """Serve metrics over HTTP from a background thread, and return their address."""
    registry = prometheus.CollectorRegistry()
    registry.register(_Collected(collect))
    try:
        server, _ = prometheus.start_http_server(port, host.strip("[]"), registry)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another with --metrics.") from None
    return f"http://{host}:{server.server_port}/metrics"
