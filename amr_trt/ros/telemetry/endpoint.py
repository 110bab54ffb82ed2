"""The page that Prometheus scrapes."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.metrics_core import Metric

from amr_trt.core.errors import printable
from amr_trt.ros.telemetry.server import listening

COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"
PREFIX = "amr_trt_"
FRESH_S = 1.0  # Whatever a thread should renew several times a second is left out after this long.

Table = Mapping[str, tuple[str, str]]  # Each metric's type and meaning.


class Page:
    def __init__(self, table: Table, namespace: str) -> None:
        self._namespace = namespace
        self.metrics = {
            name: Metric(PREFIX + name, meaning, kind) for name, (kind, meaning) in table.items()
        }

    def add(self, key: str, value: float | None, suffix: str = "", /, **labels: str) -> None:
        """What was not measured is absent."""
        if value is None:
            return
        metric = self.metrics[key]
        texts = {label: printable(text) for label, text in labels.items()}
        name = metric.name + ("_total" if metric.type == COUNTER else suffix)
        metric.add_sample(name, {"ros_namespace": self._namespace, **texts}, float(value))


def serving(address: str, port: int, collector: Any) -> AbstractContextManager[None]:
    """The registry is ours alone, since a host process may use the library's global one."""
    registry = CollectorRegistry(auto_describe=True)
    registry.register(collector)
    ProcessCollector(registry=registry)
    return listening("metrics", address, port, make_wsgi_app(registry))
