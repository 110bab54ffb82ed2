"""The pipeline under strain: overload, a second model, and a long run."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from time import monotonic, sleep
from typing import Any

import numpy as np
import psutil

from amr_trt.bench.rig import Rig
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes
from amr_trt.core.sensor import CameraConfig
from amr_trt.pipeline.config import PipelineConfig

OVERLOAD = 10


def overload(rig: Rig, frames: int, peak_hz: float) -> dict[str, Any]:
    """If anything queued, the last frames would be later than the first."""
    run = rig.flooded(frames * OVERLOAD, peak_hz * OVERLOAD)
    first, *_, last = np.array_split(run.latencies_ms(), min(4, len(run.latencies_ms())))
    return {
        **asdict(run.figures()),
        "first_quarter_p50_ms": round(float(np.median(first)), 4),
        "last_quarter_p50_ms": round(float(np.median(last)), 4),
    }


def soak(rig: Rig, frames: int) -> dict[str, Any]:
    def memory() -> tuple[int, int | None]:
        return psutil.Process().memory_info().rss, rig.backend.gpu_bytes_used()

    def feed(count: int) -> None:
        for number in range(count):
            rig.scheduler.offer(
                "", Frame(rig.images[number % len(rig.images)], number), patient=True
            )
        rig.settle()

    feed(min(frames, 1000))
    host, gpu = memory()
    feed(frames)
    host_after, gpu_after = memory()
    return {
        "frames": frames,
        "host_mib": round(host / 2**20, 1),
        "host_growth_percent": round(100 * (host_after / host - 1), 3),
        "gpu_growth_bytes": None if gpu is None or gpu_after is None else gpu_after - gpu,
    }


def beside(
    config: PipelineConfig,
    other: str,
    pictures: Sequence[Bytes],
    frames: int,
    rate_hz: float | None,
) -> dict[str, Any]:
    """The model at high priority, alone and then while `other` runs flat out at low priority."""
    (model,) = config.models
    models = (replace(model, name="high", priority=1), replace(model, name="low", model=other))
    cameras = (CameraConfig("", models=("high",)), CameraConfig("flood", models=("low",)))
    with Rig(replace(config, models=models, cameras=cameras), pictures) as rig:
        low = rig.lanes["low"].routes[0].counts

        def low_hz(since_s: float, since_count: int) -> float:
            return round((low.delivered - since_count) / (monotonic() - since_s), 2)

        with _flooding(rig):
            since = monotonic(), low.delivered
            while monotonic() < since[0] + 2 or low.delivered < since[1] + 3:
                sleep(0.1)
                rig.settle()
            other_alone_hz = low_hz(*since)
        # A camera that leaves the other model room: four of its frames, and two of our own.
        own_s = rig.paced(min(frames, 20), None, in_slot=True).figures().p50_ms / 1e3
        rate_hz = rate_hz or 1 / (4 / other_alone_hz + 2 * own_s)
        alone = rig.paced(frames, rate_hz, in_slot=True).figures()
        with _flooding(rig):
            since = monotonic(), low.delivered
            shared = rig.paced(frames, rate_hz, in_slot=True).figures()
            other_shared_hz = low_hz(*since)
        return {
            "other": rig.lanes["low"].model.name,
            "alone": asdict(alone),
            "shared": asdict(shared),
            "other_alone_hz": other_alone_hz,
            "other_shared_hz": other_shared_hz,
        }


@contextmanager
def _flooding(rig: Rig) -> Iterator[None]:
    """A frame always waits for the low-priority model."""
    done, (image, buffer) = threading.Event(), rig.filled(rig.images[0])

    def flood() -> None:
        while not done.is_set() and not rig.scheduler.fault:
            rig.scheduler.offer("flood", Frame(image), buffer, patient=True)

    thread = threading.Thread(target=flood, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        rig.scheduler.drain()
