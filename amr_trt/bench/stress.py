"""The pipeline under strain, in this process: overload, a long run, a second model, an update."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep
from typing import Any

import numpy as np
import psutil

from amr_trt.bench.report import UPDATE_PHASES
from amr_trt.bench.rig import Rig
from amr_trt.bench.timing import CAMERA_HZ, Run, alternate, pooled
from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes, Image
from amr_trt.core.sensor import CameraConfig
from amr_trt.model.load import takes_prompts
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.pipeline.scheduler import Listener
from amr_trt.pipeline.update.updater import UpdateOutcome, Updater

_OVERLOAD = 10  # Times the rate that the pipeline can keep.
_ROUNDS, _QUIET_S, _FIRST_RESULT_S = 2, 1.0, 120.0


def overload(rig: Rig, frames: int, peak_hz: float) -> dict[str, Any]:
    """If anything queued, the last frames would be later than the first."""
    run = rig.flooded(frames * _OVERLOAD, peak_hz * _OVERLOAD)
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
    """The model at high priority: alone, and while `other` runs flat out at low priority.

    With no rate it runs faster than a camera where it can, and for as long as a camera would.
    """
    (model,) = config.models
    lower = replace(model, name="low", model=other, prompts=model.prompts * takes_prompts(other))
    models = (replace(model, name="high", priority=1), lower)
    cameras = (CameraConfig("", models=("high",)), CameraConfig("flood", models=("low",)))
    with Rig(replace(config, models=models, cameras=cameras), pictures) as rig:
        low = rig.lanes["low"].routes[0].counts
        meanwhile: dict[Run, tuple[int, float]] = {}  # The other's frames, and their seconds.

        def shared(count: int, paced_hz: float | None) -> Run:
            with _flooding(rig):
                since_s, before = monotonic(), low.delivered
                run = rig.paced(count, paced_hz)
                meanwhile[run] = low.delivered - before, monotonic() - since_s
            return run

        with _flooding(rig):
            since_s, before = monotonic(), low.delivered
            while monotonic() < since_s + 2 or low.delivered < before + 3:
                sleep(0.1)
                rig.settle()
            other_alone_hz = (low.delivered - before) / (monotonic() - since_s)
        own_s = rig.paced(min(frames, 20), None).figures().p50_ms / 1e3
        if not rate_hz:  # It leaves the other model room: four of its frames, and two of our own.
            rate_hz = 1 / (4 / other_alone_hz + 2 * own_s)
            frames = max(frames, int(frames * rate_hz / CAMERA_HZ))
        runs = alternate({"alone": rig.paced, "shared": shared}, frames, rate_hz)
        other_frames, seconds = np.sum([meanwhile[run] for run in runs["shared"]], axis=0).tolist()
        return {
            "other": rig.lanes["low"].model.name,
            **{name: asdict(pooled(blocks)) for name, blocks in runs.items()},
            "other_alone_hz": round(other_alone_hz, 2),
            "other_shared_hz": round(other_frames / seconds, 2),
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


def update_gaps(
    config: PipelineConfig, manifest: Path, pictures: Sequence[Bytes], rate_hz: float
) -> dict[str, Any]:
    """The longest gap in output while a model is updated and rolled back.

    Gaps are between results, so with no stall they are the camera's period.
    """
    done_s: list[float] = []
    phases: dict[str, list[tuple[float, float]]] = {name: [] for name in UPDATE_PHASES}

    def fail(frame: Frame, camera: str, model: str, error: FrameError) -> None:
        raise error

    def change(phase: str, start: Callable[[], "Future[UpdateOutcome]"]) -> None:
        started_s, outcome = monotonic(), start().result()
        if not outcome.done:
            raise UserError(outcome.message)
        phases[phase].append((started_s, monotonic()))

    def next_result() -> None:
        count, give_up_s = len(done_s), monotonic() + _FIRST_RESULT_S
        while len(done_s) == count:
            if pipeline.scheduler.fault or monotonic() > give_up_s:
                raise pipeline.scheduler.fault or UserError("No frame gave a result.")
            sleep(0.01)

    listener = Listener(lambda _: done_s.append(monotonic()), fail, lambda _: None)
    with TemporaryDirectory() as scratch:
        folder, state = str(manifest.parent), str(Path(scratch, "state.json"))
        with (
            Pipeline(replace(config, model_folder=folder, model_state=state), listener) as pipeline,
            closing(Updater(pipeline)) as updater,
            _camera(pipeline, pictures, rate_hz),
        ):
            next_result()
            for _ in range(_ROUNDS):
                phases["quiet"].append((monotonic(), monotonic() + _QUIET_S))
                sleep(_QUIET_S)
                change("update", lambda: updater.update("", manifest.name))
                change("rollback", lambda: updater.roll_back(""))
            next_result()
            report = {**pipeline.describe(), "rate_hz": rate_hz, "rounds": _ROUNDS}
    return {**report, **{name: _gap_figures(done_s, spans) for name, spans in phases.items()}}


def _gap_figures(done_s: list[float], spans: list[tuple[float, float]]) -> dict[str, float]:
    """A gap counts for every phase that it touches."""
    before_s, after_s = np.array(done_s[:-1]), np.array(done_s[1:])
    touching = np.any([(after_s > start_s) & (before_s < end_s) for start_s, end_s in spans], 0)
    gaps_ms = (after_s - before_s)[touching] * 1e3
    return {
        "longest_gap_ms": round(float(gaps_ms.max()), 2),
        "median_gap_ms": round(float(np.median(gaps_ms)), 2),
        "results": len(gaps_ms),
        "took_s": round(max(end_s - start_s for start_s, end_s in spans), 2),
    }


@contextmanager
def _camera(pipeline: Pipeline, pictures: Sequence[Bytes], rate_hz: float) -> Iterator[None]:
    stopped = threading.Event()

    def send() -> None:
        due_s = monotonic()
        for image in cycle(map(Image.from_array, pictures)):
            pipeline.scheduler.offer("", Frame(image))
            due_s = max(due_s + 1 / rate_hz, monotonic())
            if stopped.wait(due_s - monotonic()):
                return

    pipeline.scheduler.accept()
    (thread := threading.Thread(target=send, name="camera")).start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
