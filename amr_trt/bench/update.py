"""The longest gap in output while a model is updated and rolled back, in this process."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes, Image
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.pipeline.scheduler import Listener
from amr_trt.pipeline.update.updater import UpdateOutcome, Updater

_PHASES = ("quiet", "update", "rollback")
_ROUNDS, _QUIET_S, _FIRST_RESULT_S = 2, 1.0, 120.0


def update_gaps(
    config: PipelineConfig, manifest: Path, pictures: Sequence[Bytes], rate_hz: float
) -> dict[str, Any]:
    """Each phase's gaps are between results, so with no stall they are the camera's period."""
    done_s: list[float] = []
    phases: dict[str, list[tuple[float, float]]] = {name: [] for name in _PHASES}

    def fail(frame: Frame, camera: str, model: str, error: FrameError) -> None:
        raise error

    def change(phase: str, start: Callable[[], "Future[UpdateOutcome]"]) -> None:
        started_s, outcome = time.monotonic(), start().result()
        if not outcome.done:
            raise UserError(outcome.message)
        phases[phase].append((started_s, time.monotonic()))

    def next_result() -> None:
        count, give_up_s = len(done_s), time.monotonic() + _FIRST_RESULT_S
        while len(done_s) == count:
            if pipeline.scheduler.fault or time.monotonic() > give_up_s:
                raise pipeline.scheduler.fault or UserError("No frame gave a result.")
            time.sleep(0.01)

    listener = Listener(lambda _: done_s.append(time.monotonic()), fail, lambda _: None)
    with TemporaryDirectory() as scratch:
        folder, state = str(manifest.parent), str(Path(scratch, "state.json"))
        with (
            Pipeline(replace(config, model_folder=folder, model_state=state), listener) as pipeline,
            closing(Updater(pipeline)) as updater,
            _camera(pipeline, pictures, rate_hz),
        ):
            next_result()
            for _ in range(_ROUNDS):
                phases["quiet"].append((time.monotonic(), time.monotonic() + _QUIET_S))
                time.sleep(_QUIET_S)
                change("update", lambda: updater.update("", manifest.name))
                change("rollback", lambda: updater.roll_back(""))
            next_result()
            report = {**pipeline.describe(), "rate_hz": rate_hz, "rounds": _ROUNDS}
    return {**report, **{name: _figures(done_s, spans) for name, spans in phases.items()}}


def gap_table(report: dict[str, Any]) -> str:
    line = "{:9} longest gap {longest_gap_ms:.1f} ms, median {median_gap_ms:.1f} ms, in {took_s} s"
    heading = "{device}, with {runtime}; frames at {rate_hz:g} Hz".format(**report)
    return "\n".join([heading, *(line.format(name, **report[name]) for name in _PHASES)])


def _figures(done_s: list[float], spans: list[tuple[float, float]]) -> dict[str, float]:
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
        due_s = time.monotonic()
        for image in cycle(map(Image.from_array, pictures)):
            pipeline.scheduler.offer("", Frame(image))
            due_s = max(due_s + 1 / rate_hz, time.monotonic())
            if stopped.wait(due_s - time.monotonic()):
                return

    pipeline.scheduler.accept()
    (thread := threading.Thread(target=send, name="camera")).start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
