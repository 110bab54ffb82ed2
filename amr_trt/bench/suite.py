"""One run of the benchmark: every path, on the same engine and the same frames."""

import hashlib
import logging
import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from statistics import median
from time import monotonic_ns
from typing import Any

from amr_trt import __version__
from amr_trt.bench import stress
from amr_trt.bench.agreement import Found, check_agreement
from amr_trt.bench.peers import settings_of
from amr_trt.bench.report import ratios
from amr_trt.bench.rig import Rig
from amr_trt.bench.timing import Run
from amr_trt.bench.topics import linked, several_cameras
from amr_trt.bench.usual import UsualDetector
from amr_trt.core.backend import STAGES, Span
from amr_trt.core.image import Bytes
from amr_trt.core.process import settle_interpreter
from amr_trt.pipeline.backends import load_for
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.ros.middleware.transport import benchmark_transport, benchmark_transport_name
from amr_trt.ros.probes.typed import image_message, read_detections, serialized

FORMAT_VERSION = 1
_TRIAL = 16  # Frames that warm a path up, and find its pace.
_TIMELINE = 24
_TOPIC_PERIOD = 1.3  # In latencies. A hop takes long and varies little, so less slack will do.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What to measure, besides the bare engine."""

    parts: Sequence[str]  # Of `process`, `topics` and `overload`.
    frames: int | None = None  # None suits the back end.
    rate_hz: float | None = None  # None suits each path.
    beside: str = ""  # A model that runs flat out meanwhile.
    cameras: int = 0  # Of JPEG.
    soak: int = 0  # Frames, over which memory is watched.
    stock_dds: bool = False
    scene: str = ""  # The floor model.


def benchmark(
    config: PipelineConfig, pictures: Sequence[Bytes], plan: Plan, report: dict[str, Any]
) -> None:
    """Fills `report` as it goes, so that a run which is cut short keeps what it measured."""
    try:
        _measure(config, pictures, plan, report)
    finally:
        if report.get("paths"):
            report["ratios"] = ratios(report)


def _measure(
    config: PipelineConfig, pictures: Sequence[Bytes], plan: Plan, report: dict[str, Any]
) -> None:
    settings = settings_of(config)
    if plan.beside:
        load_for(config, ModelConfig(model=plan.beside))  # To fail now, and not in minutes.
    if plan.scene:
        from amr_trt.bench import scene  # It needs messages that the rest can do without.

        scene.check_floor_model(config, plan.scene)
    with Rig(config, pictures) as rig:
        suite = _Suite(rig, pictures, plan, report)
        settle_interpreter()
        suite.floor()
        if "process" in plan.parts:
            suite.in_process()
        if {"process", "overload"} & set(plan.parts):
            suite.throughput()
        if "overload" in plan.parts:
            log.info("Overloading the pipeline.")
            peak_hz = report["paths"]["overlapped"]["throughput_hz"]
            report["overload"] = stress.overload(rig, suite.frames, peak_hz)
        if plan.soak:
            log.info("Running %d frames, for memory.", plan.soak)
            report["soak"] = stress.soak(rig, plan.soak)
    if "topics" in plan.parts:
        with benchmark_transport(plan.stock_dds):
            suite.topics(settings)
    if plan.scene:
        log.info("Timing image to obstacle.")
        with benchmark_transport(plan.stock_dds):
            report["scene"] = scene.image_to_obstacle(
                config, plan.scene, pictures, suite.scene_frames, plan.rate_hz
            )
    if plan.beside:
        log.info("Timing it beside %s.", plan.beside)
        report["beside"] = stress.beside(config, plan.beside, pictures, suite.frames, plan.rate_hz)
    if plan.cameras:
        log.info("Timing %d JPEG cameras.", plan.cameras)
        with benchmark_transport(plan.stock_dds):
            report["cameras"] = several_cameras(settings, pictures, plan.cameras, suite.few)
    report["complete"] = True


class _Suite:
    """The paths that share one rig. It begins by checking that they find the same things."""

    def __init__(
        self, rig: Rig, pictures: Sequence[Bytes], plan: Plan, report: dict[str, Any]
    ) -> None:
        self.report = report
        self._rig, self._plan, lane = rig, plan, rig.lane
        self._stopwatch = lane.variant.stopwatch
        self.frames = plan.frames or (100 if rig.backend.name == "cpu" else 5000)
        self.scene_frames = plan.frames or (30 if rig.backend.name == "cpu" else 240)
        if plan.scene and not plan.parts:
            self.frames = self.scene_frames
        self.few = max(self.frames // 10, min(self.frames, 20))  # For what has no target.
        self._typed = [image_message(picture) for picture in pictures]
        engine = rig.backend.plain_engine(lane.model, lane.config.precision)
        self._usual = UsualDetector(lane.model, engine, lane.selection)
        self._found = [read_detections(message) for message in rig.messages()]
        self._agree("The usual node", [self._usual_bytes(n) for n in range(len(pictures))])
        if not any(self._found):
            log.warning("Nothing was detected, which flatters every path. Give other `--images`.")
        digest = hashlib.sha256()
        for picture in pictures:
            digest.update(picture.data)
        report |= {
            "format_version": FORMAT_VERSION,
            "complete": False,
            "amr_trt": __version__,
            "hardware": {
                **rig.describe(),
                "cpu": f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores",
                "python": platform.python_version(),
                "gpu_bytes_used": rig.backend.gpu_bytes_used(),
            },
            "settings": {
                **settings_of(rig.config),
                "model": lane.model.name,
                "model_sha256": lane.model.sha256,
                "precision": rig.precision(lane),
                "size": f"{pictures[0].shape[1]}x{pictures[0].shape[0]}",
                "dds": benchmark_transport_name(plan.stock_dds),
                "pictures_sha256": digest.hexdigest(),
                "detections_per_frame": round(sum(map(len, self._found)) / len(pictures), 1),
            },
            "notes": lane.runner.notes,
            "paths": {},
        }

    def floor(self) -> None:
        log.info("Timing the bare engine.")
        run_engine = self._stopwatch.run_engine
        _serial(lambda _: run_engine(), _TRIAL, None)
        self._keep("floor", _serial(lambda _: run_engine(), self.frames, None))

    def in_process(self) -> None:
        rig = self._rig
        for name, in_slot in (("slot", True), ("memory", False)):
            log.info("Timing ours, from %s.", "a slot" if in_slot else "ordinary memory")
            rate_hz = self._pace(rig.paced(_TRIAL, None, in_slot).figures().p50_ms)
            self._keep(name, rig.paced(self.frames, rate_hz, in_slot))
        log.info("Timing the usual node.")
        rate_hz = self._pace(_serial(self._usual_bytes, _TRIAL, None).figures().p50_ms)
        self._keep("usual", _serial(self._usual_bytes, self.frames, rate_hz))
        with self._stopwatch.timeline(_TIMELINE) as spans:
            rig.paced(_TIMELINE, None, True)
        self.report["stages_ms"] = {
            stage: round(median(s.end_ms - s.start_ms for s in spans if s.stage == stage), 4)
            for stage in STAGES
        }

    def throughput(self) -> None:
        log.info("Timing ours, flat out.")
        self._keep("overlapped", self._rig.flooded(self.frames))
        with self._stopwatch.timeline(_TIMELINE) as spans:
            self._rig.flooded(_TIMELINE)
        self.report["timeline"] = {
            "overlaps": overlaps(spans),
            "spans": [span._asdict() for span in spans],
        }

    def topics(self, settings: dict[str, Any]) -> None:
        messages, rate_hz = [serialized(message) for message in self._typed], 0.0
        for kind in ("ours", "hop", "usual"):
            log.info("Timing topic to topic: %s.", kind)
            with linked(kind, settings) as link:
                replies, latencies_ms = zip(*map(link.ask, messages), strict=True)
                if kind != "hop":  # It keeps our pace, since the two are compared.
                    self._agree(f"The topic of {kind}", replies)
                    rate_hz = self._pace(median(latencies_ms), _TOPIC_PERIOD)
                frames = self.few if kind == "usual" else self.frames
                log.info("That takes %.0f s, at %.0f Hz.", frames / rate_hz, rate_hz)
                self._keep(f"topic_{kind}", link.paced(messages, frames, rate_hz))

    def _usual_bytes(self, number: int) -> bytes:
        return serialized(self._usual.on_image(self._typed[number % len(self._typed)]))

    def _agree(self, name: str, messages: Sequence[bytes]) -> None:
        theirs: list[Found] = [read_detections(message) for message in messages]
        check_agreement(name, self._found, theirs, self._rig.lane.selection.score)

    def _pace(self, latency_ms: float, period: float = 2) -> float:
        """Slow enough that a frame finds the path idle."""
        return self._plan.rate_hz or 1e3 / (period * latency_ms)

    def _keep(self, name: str, run: Run) -> None:
        self.report["paths"][name] = asdict(run.figures())


def overlaps(spans: Sequence[Span]) -> int:
    """The pairs of stages, of different frames, that ran at the same time."""
    return sum(
        a.frame != b.frame
        and a.stage != b.stage
        and max(a.start_ms, b.start_ms) < min(a.end_ms, b.end_ms)
        for a, b in combinations(spans, 2)
    )


def _serial(work: Callable[[int], object], frames: int, rate_hz: float | None) -> Run:
    """As with a subscription of depth 1, a frame is lost if the next is due before it starts."""
    with Run(frames, rate_hz).measuring() as run:
        for number in range(frames):
            if rate_hz:
                run.wait_until(run.due(number))
                if number + 1 < frames and monotonic_ns() > run.due(number + 1):
                    continue
            else:
                run.due(number)
            work(number)
            run.done_ns[number] = monotonic_ns()
    return run
