"""The live view's page, and who may see it.

A page asks for the next state only once it has shown the last. So nothing queues for a slow one,
and one that is hidden, stalled or closed soon counts as gone.
"""

import base64
import hashlib
import json
import re
import socket
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from importlib.resources import files
from ipaddress import ip_address
from time import monotonic, sleep
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray

from amr_trt.core.health import Health
from amr_trt.ros.reporter import Reporter
from amr_trt.ros.telemetry.view_state import Lookout, health_state
from amr_trt.ros.wiring import Wiring

MOST_VIEWERS = 4
GONE_S = 3.0
_FRESH_S = 1.0
_PERIODS_S = 1 / 30, 0.25  # Between a viewer's states. Within these, `overlay_rate_hz` decides.
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::[0-9]+)?")
_TEXT = "text/plain; charset=utf-8"

_Answer = tuple[HTTPStatus, str, bytes]  # With its content's type.


@dataclass
class _Viewer:
    due_s: float = 0.0
    sent_s: float = 0.0  # It has the pictures up to this time.


class LiveView:
    """A WSGI application."""

    def __init__(self, namespace: str, reporter: Reporter) -> None:
        self._namespace, self._reporter = namespace, reporter
        self._page = files(__package__).joinpath("view.html").read_bytes()
        self._headers = _guarding_headers(self._page)
        self._health: tuple[Health, float] | None = None
        self._state: tuple[dict[str, Any], float] | None = None  # Viewers share it.
        self._lock = threading.Lock()  # For the next three.
        self._viewers: dict[str, _Viewer] = {}
        self._wiring: Wiring | None = None
        self._lookout: Lookout | None = None  # Only while there are viewers.

    def watch(self, wiring: Wiring | None) -> None:
        """Each pipeline, before its first frame, and None once that is about to close."""
        with self._lock:
            self._wiring = wiring
            self._look_away()

    def hear(self, health: Health, message: DiagnosticArray) -> None:
        self._health = health, monotonic()
        if self._viewers:
            with self._lock:
                since_s = monotonic() - GONE_S
                self._viewers = {k: v for k, v in self._viewers.items() if v.due_s > since_s}
                if not self._viewers:
                    self._look_away()

    def __call__(self, request: dict[str, Any], start: Callable[..., object]) -> Iterable[bytes]:
        status, kind, body = self._answer(request)
        headers = {**self._headers, "Content-Type": kind, "Content-Length": str(len(body))}
        start(f"{status.value} {status.phrase}", [*headers.items()])
        return [] if request["REQUEST_METHOD"] == "HEAD" else [body]

    def _answer(self, request: Mapping[str, Any]) -> _Answer:
        if refusal := _refusal(request):
            return HTTPStatus.FORBIDDEN, _TEXT, refusal.encode()
        if request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, _TEXT, b"The live view is read-only."
        if request["PATH_INFO"] == "/":
            return HTTPStatus.OK, "text/html; charset=utf-8", self._page
        if request["PATH_INFO"] != "/state":
            return HTTPStatus.NOT_FOUND, _TEXT, b"The live view is at /."
        # No browser lets another site's page send a header of this kind without our consent.
        if not (name := request.get("HTTP_X_VIEWER", "")[:64]):
            return HTTPStatus.FORBIDDEN, _TEXT, b"This is for the live view's own page, at /."
        return self._next_state(name)

    def _next_state(self, name: str) -> _Answer:
        """A line of JSON, and then the JPEGs that it lists, which are those new to this viewer."""
        with self._lock:
            if name not in self._viewers and len(self._viewers) >= MOST_VIEWERS:
                busy = f"{MOST_VIEWERS} others are watching, which is the limit. Close one of them."
                return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, busy.encode()
            if self._wiring and not self._lookout:
                self._lookout = Lookout(self._wiring)
            period_s = self._lookout.period_s if self._lookout else _PERIODS_S[1]
            period_s = min(max(period_s, _PERIODS_S[0]), _PERIODS_S[1])
            viewer = self._viewers.setdefault(name, _Viewer())
            viewer.due_s = due_s = max(viewer.due_s + period_s, monotonic())
        sleep(max(due_s - monotonic(), 0))
        self._reporter.wait_for_a_gap()
        lookout = self._lookout
        pictures = lookout.pictures_since(viewer.sent_s) if lookout else []
        viewer.sent_s = max((picture.drawn_s for picture in pictures), default=viewer.sent_s)
        listed = [(picture.name, len(picture.jpeg)) for picture in pictures]
        text = json.dumps(self._present(lookout, period_s / 2) | {"pictures": listed})
        body = b"".join([text.encode(), b"\n", *(picture.jpeg for picture in pictures)])
        return HTTPStatus.OK, "application/octet-stream", body

    def _present(self, lookout: Lookout | None, oldest_s: float) -> dict[str, Any]:
        now_s, heard = monotonic(), self._health
        if (last := self._state) and now_s - last[1] < oldest_s:
            return last[0]
        health = heard[0] if heard and now_s - heard[1] < _FRESH_S else None
        limits = lookout.limits() if lookout else {}
        state = {
            "namespace": self._namespace,
            **health_state(health, self._reporter.board() if health else None, limits),
            "tiles": lookout.tiles() if lookout else [],
            "above": lookout.from_above() if lookout else None,
        }
        self._state = state, now_s
        return state

    def _look_away(self) -> None:
        if self._lookout:
            self._lookout.close()
        self._lookout = self._state = None


def _refusal(request: Mapping[str, Any]) -> str:
    """Another site can point a name of its own at the robot, and so pass for the robot's page."""
    host, own = request.get("HTTP_HOST", "").lower(), socket.gethostname().lower()
    name = "".join(found.groups("")) if (found := _HOST.fullmatch(host)) else ""
    if name not in ("localhost", own, f"{own.partition('.')[0]}.local"):
        try:
            ip_address(name)
        except ValueError:
            return "Open the live view by the robot's IP address, or by its own host name."
    senders = (request.get(key) for key in ("HTTP_ORIGIN", "HTTP_REFERER"))
    hosts = {sender.lower().partition("://")[2].partition("/")[0] for sender in senders if sender}
    if hosts - {host} or request.get("HTTP_SEC_FETCH_SITE", "none") not in ("none", "same-origin"):
        return "The live view answers no other site's page. Type its address into the browser."
    return ""


def _guarding_headers(page: bytes) -> dict[str, str]:
    """The browser runs the page's own script and style, and lets it reach nothing but us."""
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, content in re.findall(rb"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content).digest())
        policy += f"; {tag.decode()}-src 'sha256-{digest.decode()}'"
    return {
        "Content-Security-Policy": f"{policy}; base-uri 'none'; form-action 'none'",
        "Cross-Origin-Resource-Policy": "same-origin",
        "X-Frame-Options": "DENY",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
