"""A camera inside the process, which fills a sink's memory and reconnects by itself."""

import threading
import time
from collections.abc import Callable
from typing import Any

from amr_trt.sources.address import parse
from amr_trt.sources.capture import ADVICE, silence_libraries
from amr_trt.sources.connection import Connection, Sink

FIRST_RETRY_S = 0.25
LAST_RETRY_S = 4.0
# Longer than OpenCV's own time-outs, which are the cleaner way out where they work.
SILENCE_S = 12.0
# Each holds a thread and perhaps a device, so they must not pile up.
MAX_HUNG = 4
_POLL_S = 0.05
_RELEASE_S = 0.5


class Camera:
    """Raises UserError for a source or a setting that can never work. Zero means its own."""

    def __init__(
        self,
        source: str,
        sink: Sink[Any],
        frame_id: str,
        now_ns: Callable[[], int],
        *,
        width: int = 0,
        height: int = 0,
        fps: float = 0.0,
    ) -> None:
        self._address = parse(source, width, height, fps)
        if self._address.name != source:
            silence_libraries()
        self._sink, self._frame_id, self._now_ns = sink, frame_id, now_ns
        self._gate = threading.RLock()
        # Each run has its own event, so that a restart cannot revive the run before it.
        self._stopped = threading.Event()
        self._stopped.set()
        self._connections: list[Connection] = []
        self._watcher: threading.Thread | None = None

    @property
    def name(self) -> str:
        """The source, as it may be shown."""
        return self._address.name

    def start(self) -> None:
        if self._stopped.is_set():
            self._stopped = stopped = threading.Event()
            name = f"camera {self._frame_id} watch"
            self._watcher = threading.Thread(
                target=self._watch, args=(stopped,), name=name, daemon=True
            )
            self._watcher.start()

    def stop(self) -> None:
        """When this returns, no lease is out and the sink gets no more calls."""
        self._stopped.set()
        with self._gate:
            connections = self._connections
        for connection in connections:
            connection.close()
        # A healthy device is free again in time for a restart, and no thread holds on to the sink.
        # A hung one is not waited for.
        threads = [*connections[-1:], *filter(None, [self._watcher])]
        if threading.current_thread() not in threads:
            for thread in threads:
                thread.join(_RELEASE_S)

    def _watch(self, stopped: threading.Event) -> None:
        retry_s = FIRST_RETRY_S
        while not stopped.is_set():
            failure, frames = self._attempt(stopped)
            with self._gate:
                if not stopped.is_set():
                    self._sink.problem(failure)
            if frames > 1:  # A source that dies after one frame has not recovered.
                retry_s = FIRST_RETRY_S
            stopped.wait(retry_s)
            retry_s = min(2 * retry_s, LAST_RETRY_S)

    def _attempt(self, stopped: threading.Event) -> tuple[str, int]:
        """Why the connection ended, and how many frames it gave."""
        advice = ADVICE[self._address.kind]
        with self._gate:
            if stopped.is_set():
                return "", 0
            hung = [connection for connection in self._connections if connection.is_alive()]
            if len(hung) >= MAX_HUNG:
                return f"{self.name} hangs in its driver. {advice} Then restart this process.", 0
            connection = Connection(
                self._address, self._sink, self._gate, self._frame_id, self._now_ns
            )
            self._connections = [*hung, connection]
            connection.start()
        while connection.is_alive() and not stopped.wait(_POLL_S):
            if time.monotonic() - connection.heard_s > SILENCE_S:
                connection.close()
                silent = f"{self.name} has sent nothing for {SILENCE_S:g} s. {advice}"
                return connection.failure or silent, connection.frames
        return connection.failure, connection.frames
