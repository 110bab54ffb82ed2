"""The perceiver's own thread, so that no model's next frame waits for the scene."""

import threading
from collections import deque
from collections.abc import Callable

from amr_trt.scene.events import Event
from amr_trt.scene.perceiver import Perceiver

_TICK_S = 0.05
_MOST_WAITING = 16  # Of one kind from one camera.


class Worker:
    """Hold `lock` to call the perceiver from another thread. `fault` is told of an exception."""

    def __init__(self, perceiver: Perceiver, fault: Callable[[BaseException], None]) -> None:
        self._perceiver, self._fault = perceiver, fault
        self.lock = threading.Lock()
        self._wake = threading.Condition()
        self._waiting: dict[tuple[type, str], deque[Event]] = {}
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="perceiver", daemon=True)
        self._thread.start()

    def post(self, camera: str, event: Event) -> None:
        """From any thread. It never waits for the perceiver, and sheds the oldest of a kind."""
        with self._wake:
            key = type(event), camera
            self._waiting.setdefault(key, deque(maxlen=_MOST_WAITING)).append(event)
            self._wake.notify()

    def pause(self) -> None:
        """Nothing that was posted is published once this has returned."""
        with self.lock:
            self._perceiver.observe(*self._take())
            self._perceiver.pause()

    def close(self) -> None:
        with self._wake:
            self._closed = True
            self._wake.notify()
        self._thread.join()

    def _take(self) -> list[Event]:
        with self._wake:
            waiting, self._waiting = self._waiting, {}
        return [event for events in waiting.values() for event in events]

    def _run(self) -> None:
        try:
            while True:
                with self._wake:
                    self._wake.wait_for(lambda: self._waiting or self._closed, _TICK_S)
                    if self._closed:
                        return
                with self.lock:
                    self._perceiver.observe(*self._take())
        except Exception as error:
            self._fault(error)
