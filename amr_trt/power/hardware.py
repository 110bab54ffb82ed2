"""Sensors and levers on threads of their own: either can hang, and the heartbeat must not."""

import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from amr_trt.power.config import Config
from amr_trt.power.levers import Levers, record_path
from amr_trt.power.sensors import BoardSample, find_sensors

_PERIOD_S = 0.2


class Hardware:
    """Read `latest`, and set `goal`. `levers` is None on all but a Jetson."""

    def __init__(self, root: Path, config: Config, dry_run: bool) -> None:
        self.sensors = sensors = find_sensors(root)
        record = None if dry_run else record_path(root)
        self.levers = Levers(root, config, record) if sensors and sensors.has_levers else None
        self.left_on = self.levers.original.rung if self.levers and self.levers.original else 0
        self.goal: tuple[int, bool] | None = None  # The rung, and whether the kernel may throttle.
        self.error: Exception | None = None
        self._patience_s = 3 * config.nvpmodel_timeout_s
        self._done = threading.Event()
        self._sense()
        self._repeat(self._sense)
        self._mover = self._repeat(self._move)

    def close(self, hot: bool) -> None:
        self._done.set()
        self._mover.join(self._patience_s)
        if self.levers and not self._mover.is_alive():
            self.levers.close(hot)

    def _sense(self) -> None:
        self.latest = (self.sensors.read() if self.sensors else BoardSample()), monotonic()

    def _move(self) -> None:
        if self.levers and (goal := self.goal):
            self.levers.apply(goal[0], monotonic(), goal[1])

    def _repeat(self, job: Callable[[], None]) -> threading.Thread:
        def loop() -> None:
            try:
                while not self._done.wait(_PERIOD_S):
                    job()
            except Exception as error:
                self.error = error

        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        return thread
