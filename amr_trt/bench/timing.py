"""Pacing frames, and the figures of one run: its latencies, CPU time, memory and energy."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from time import monotonic, monotonic_ns

import numpy as np
import psutil
from numpy.typing import NDArray

from amr_trt.core.errors import UserError
from amr_trt.power.nvml import Nvml
from amr_trt.power.sysfs import Rails

_SAMPLE_S = 0.25
SPIN_NS = 400_000  # A sleep can overshoot by this much, which would count as latency.
# Through ctypes it releases the GIL, as a camera does.
_sched_yield = ctypes.CDLL(None).sched_yield


@dataclass(frozen=True)
class Figures:
    frames: int
    drops: int
    paced_hz: float | None
    throughput_hz: float
    p50_ms: float
    p99_ms: float
    max_ms: float
    cpu_ms_per_frame: float
    memory_mib: float
    joules_per_frame: float | None


class Run:
    """Each frame is timed from when it was due, so that a stall counts for all that it delays."""

    def __init__(self, frames: int, rate_hz: float | None = None, pid: int | None = None) -> None:
        self.frames, self.rate_hz = frames, rate_hz
        self.due_ns, self.done_ns = np.full(frames, 0), np.full(frames, 0)
        self._process, self._spared_s = psutil.Process(pid), 0.0
        self._own = pid is None

    def due(self, number: int) -> int:
        """Without a rate, a frame is due when it is asked for."""
        due_ns = (
            self._start_ns + int(number * 1e9 / self.rate_hz) if self.rate_hz else monotonic_ns()
        )
        self.due_ns[number] = due_ns
        return due_ns

    def wait_until(self, due_ns: int) -> None:
        if (sleep_ns := due_ns - SPIN_NS - monotonic_ns()) > 0:
            time.sleep(sleep_ns / 1e9)
        self._spared_s += max(due_ns - monotonic_ns(), 0) / 1e9  # The benchmark's own CPU time.
        while monotonic_ns() < due_ns:
            _sched_yield()

    @contextmanager
    def measuring(self) -> Iterator["Run"]:
        with _energy() as joules:
            cpu_s = self._cpu_s()
            self._start_ns = monotonic_ns() + 10_000_000
            yield self
            self._cpu_spent_s = max(self._cpu_s() - cpu_s - self._spared_s, 0)
            self._joules = joules()
        self._memory = self._process.memory_info().rss

    def latencies_ms(self) -> NDArray[np.float64]:
        return np.asarray((self.done_ns - self.due_ns)[self.done_ns > 0] / 1e6, np.float64)

    def figures(self) -> Figures:
        latencies_ms = self.latencies_ms()
        if not (done := len(latencies_ms)):
            raise UserError(
                "No frame gave a result. Run `amr-trt replay` on the pictures to see why."
            )
        p50, p99, most = np.percentile(latencies_ms, [50, 99, 100]).round(4).tolist()
        return Figures(
            frames=self.frames,
            drops=self.frames - done,
            paced_hz=self.rate_hz and round(self.rate_hz, 2),
            throughput_hz=round(done * 1e9 / int(self.done_ns.max() - self.due_ns[0]), 2),
            p50_ms=p50,
            p99_ms=p99,
            max_ms=most,
            cpu_ms_per_frame=round(self._cpu_spent_s * 1e3 / done, 3),
            memory_mib=round(self._memory / 2**20, 1),
            joules_per_frame=round(self._joules / done, 4) if self._joules else None,
        )

    def _cpu_s(self) -> float:
        return time.process_time() if self._own else float(sum(self._process.cpu_times()[:2]))


@contextmanager
def _energy() -> Iterator[Callable[[], float | None]]:
    """Gives a function for the joules so far, idle draw included.

    They come from a Jetson's power rails or a discrete GPU's counter, and elsewhere are None.
    """
    rails = Rails()
    first_watts, started = rails.watts(), monotonic()
    if first_watts is None:
        nvml = Nvml()
        first = nvml.joules()
        yield lambda: None if first is None else (nvml.joules() or first) - first
        return
    watts, done = [first_watts], threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_S):
            watts.append(rails.watts() or watts[-1])

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield lambda: fmean(watts) * (monotonic() - started)
    finally:
        done.set()
