"""The HTTP server of the metrics and of the live view."""

import errno
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from amr_trt.core.errors import UserError

MOST_CONNECTIONS = 32
_BUSY = b"HTTP/1.0 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n"
_FIXES = {
    errno.EADDRINUSE: "Give each pipeline and each watchdog on this machine a port of its own.",
    errno.EACCES: "Choose a port from 1024 up.",
}


class _Handler(WSGIRequestHandler):
    timeout = 10  # Else a client that drops off the Wi-Fi would keep its thread for ever.

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingMixIn, WSGIServer):
    """The library's own looks its address up in DNS, which stalls on a robot with no network."""

    daemon_threads, request_queue_size = True, MOST_CONNECTIONS

    def __init__(self, family: socket.AddressFamily, address: str, port: int) -> None:
        self.address_family = family
        self.server_name, self.server_port = address, port
        self._connections: set[socket.socket] = set()
        super().__init__((address, port), _Handler)

    def server_bind(self) -> None:
        TCPServer.server_bind(self)
        self.setup_environ()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Each connection has a thread, so there are only so many."""
        if len(self._connections) >= MOST_CONNECTIONS:
            with suppress(OSError):
                request.send(_BUSY, socket.MSG_DONTWAIT)
            return False
        self._connections.add(request)
        return True

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)


@contextmanager
def listening(
    name: str, address: str, port: int, app: Callable[..., Iterable[bytes]]
) -> Iterator[None]:
    """Serves a WSGI `app`. The user's settings for it are `NAME_address` and `NAME_port`."""
    try:
        family = socket.AF_INET6 if ip_address(address).version == 6 else socket.AF_INET
        server = _Server(family, address, port)
    except ValueError:
        raise UserError(
            f"`{name}_address` is {address!r}; expected an IP address, such as 127.0.0.1."
        ) from None
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, f"Set `{name}_address` to one of this machine's.")
        raise UserError(
            f"`{name}_port` {port} cannot be opened on {address}: {error.strerror}. {fix}"
        ) from None
    with server:
        server.set_app(app)
        threading.Thread(target=server.serve_forever, name=name, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
