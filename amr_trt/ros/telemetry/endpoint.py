"""The HTTP server that Prometheus scrapes."""

import errno
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ipaddress import ip_address
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.metrics_core import Metric

from amr_trt.core.errors import UserError, printable

COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"
PREFIX = "amr_trt_"
FRESH_S = 1.0  # Whatever a thread should renew several times a second is left out after this long.

Table = Mapping[str, tuple[str, str]]  # Each metric's type and meaning.
_FIXES = {
    errno.EADDRINUSE: "Give each pipeline and each watchdog on this machine a port of its own.",
    errno.EACCES: "Choose a port from 1024 up.",
}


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


class _Handler(WSGIRequestHandler):
    timeout = 10  # Else a scraper that drops off the Wi-Fi would keep its thread for ever.

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingMixIn, WSGIServer):
    """The library's own looks its address up in DNS, which stalls on a robot with no network."""

    daemon_threads = True

    def __init__(self, family: socket.AddressFamily, address: str, port: int) -> None:
        self.address_family = family
        self.server_name, self.server_port = address, port
        super().__init__((address, port), _Handler)

    def server_bind(self) -> None:
        TCPServer.server_bind(self)
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)


@contextmanager
def serving(address: str, port: int, collector: Any) -> Iterator[None]:
    """The registry is ours alone, since a host process may use the library's global one."""
    try:
        family = socket.AF_INET6 if ip_address(address).version == 6 else socket.AF_INET
        server = _Server(family, address, port)
    except ValueError:
        raise UserError(
            f"`metrics_address` is {address!r}; expected an IP address, such as 127.0.0.1."
        ) from None
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, "Set `metrics_address` to one of this machine's.")
        raise UserError(
            f"`metrics_port` {port} cannot be opened on {address}: {error.strerror}. {fix}"
        ) from None
    with server:
        registry = CollectorRegistry(auto_describe=True)
        registry.register(collector)
        ProcessCollector(registry=registry)
        server.set_app(make_wsgi_app(registry))
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
