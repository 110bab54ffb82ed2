"""One run of the benchmark: every path, on the same engine and the same frames."""

import hashlib
import logging
import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import median
from typing import Any

from amr_trt import __version__
from amr_trt.bench import lidar, scene, stress
from amr_trt.bench.agreement import Found, check_agreement
from amr_trt.bench.peers import settings_of
from amr_trt.bench.pictures import stretched
from amr_trt.bench.report import PARTS, ratios
from amr_trt.bench.rig import Rig
from amr_trt.bench.timing import CAMERA_HZ, Feed, Run, alternate, at_one_pace, pooled, serial
from amr_trt.bench.topics import jpeg_messages, linked, several_cameras
from amr_trt.bench.usual import UsualDetector
from amr_trt.core.backend import STAGES, Span
from amr_trt.core.errors import UserError
from amr_trt.core.image import Bytes
from amr_trt.core.process import settle_interpreter
from amr_trt.core.task import Task
from amr_trt.pipeline.backends import load_for
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.ros.middleware.transport import benchmark_transport, benchmark_transport_name
from amr_trt.ros.probes.typed import image_message, read_detections, serialized
from amr_trt.sensors.camera.sensor import ON_CPU

FORMAT_VERSION = 1
_TIMELINE = 24
_FOR_DETECTORS = frozenset({"topics", "jpeg", "scene"})
_FLAT_OUT_SHARE = 0.4  # Of the time that a path takes at a camera's rate.
_NO_GPU_JPEG = "The GPU did not decode the JPEGs, so only the CPU was timed. See docs/cameras.md."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What to measure, besides the bare engine."""

    parts: Sequence[str] | None  # Of the report's `PARTS`. None is all that suit the back end.
    frames: int | None = None  # None suits the back end.
    rate_hz: float | None = None  # None is a camera's, or less for paths that cannot keep it.
    beside: str = ""  # A model that runs flat out meanwhile.
    int8_model: str = ""  # A variant, whose engine is set beside the model's.
    cameras: int = 0  # Of JPEG.
    soak: int = 0  # Frames, over which memory is watched.
    stock_dds: bool = False
    floor_model: str = ""
    scene_size: tuple[int, int] | None = None  # None is the pictures' own.
    sweep: Path | None = None  # For the lidar. None is a rendered one.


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
    # To fail now, and not in minutes.
    asked = {f"--parts {part}": True for part in _FOR_DETECTORS.intersection(plan.parts or ())}
    asked |= {"--cameras": bool(plan.cameras), "--scene": bool(plan.floor_model)}
    flags = [flag for flag, given in asked.items() if given]
    if flags and not _gives_only_boxes(load_for(config, config.models[0]).task):
        raise UserError(
            f"`{min(flags)}` times a model that gives boxes and nothing else, and this one has "
            "another task. Leave that flag out."
        )
    if plan.beside:
        load_for(config, ModelConfig(model=plan.beside))
    if plan.int8_model and not load_for(config, ModelConfig(model=plan.int8_model)).quantized:
        raise UserError(
            f"`--int8-model` is {plan.int8_model}, which is not quantized. "
            "Give the manifest that `amr-trt quantize` wrote."
        )
    if plan.floor_model:
        scene.check_floor_model(config, plan.floor_model)
    points = lidar.load_sweep(plan.sweep)
    with Rig(config, pictures) as rig:
        suite = _Suite(rig, pictures, plan, report)
        parts, frames = suite.parts, suite.frames
        settle_interpreter()
        suite.in_process()
        if {"process", "overload"} & parts:
            suite.throughput()
        if "overload" in parts:
            suite.overload()
        if "lidar" in parts:
            log.info("Timing a lidar's sweep to obstacles.")
            report["lidar"] = lidar.sweep_to_obstacles(rig, points, frames, plan.rate_hz)
        if plan.soak:
            log.info("Running %d frames, for memory.", plan.soak)
            report["soak"] = stress.soak(rig, plan.soak)
        if plan.int8_model:
            suite.int8()
    if "memory" in parts:
        suite.memory()
    with benchmark_transport(plan.stock_dds):
        if "topics" in parts:
            suite.topics()
        if "jpeg" in parts:
            suite.jpeg()
        if "scene" in parts:
            log.info("Timing image and depth to obstacles.")
            seen = stretched(pictures, plan.scene_size) if plan.scene_size else pictures
            report["scene"] = scene.image_to_obstacle(
                config, plan.floor_model, seen, frames, plan.rate_hz
            )
        if plan.cameras:
            log.info("Timing %d JPEG cameras.", plan.cameras)
            report["cameras"] = several_cameras(settings_of(config), pictures, plan.cameras, frames)
    if plan.beside:
        log.info("Timing it beside %s.", plan.beside)
        report["beside"] = stress.beside(config, plan.beside, pictures, frames, plan.rate_hz)
    report["complete"] = True


class _Suite:
    """Each method times paths that are compared. They must first find the same things."""

    def __init__(
        self, rig: Rig, pictures: Sequence[Bytes], plan: Plan, report: dict[str, Any]
    ) -> None:
        self._rig, self._pictures, self._plan, self._report = rig, pictures, plan, report
        lane, on_gpu = rig.lane, rig.backend.name != "cpu"
        self.frames = plan.frames or (600 if on_gpu else 60)
        self.parts = set(PARTS if plan.parts is None else plan.parts)
        if plan.parts is None and not on_gpu:
            self.parts -= {"memory", "jpeg", "lidar"}  # They are about what a GPU does.
        task = lane.model.task
        self._only_boxes = _gives_only_boxes(task)
        if plan.parts is None and not self._only_boxes:
            self.parts -= _FOR_DETECTORS
        if plan.floor_model:
            self.parts.add("scene")
        if plan.sweep:
            self.parts.add("lidar")
        self._typed = [image_message(picture) for picture in pictures]
        self._found = [read_detections(message) for message in rig.messages()]
        if self._only_boxes:
            engine = rig.backend.plain_engine(lane.model, lane.config.precision)
            self._usual = UsualDetector(lane.model, engine, lane.selection)
            self._agree("The usual node", [self._usual_bytes(n) for n in range(len(pictures))])
        if task.has_boxes and not any(self._found):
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
                "score": lane.selection.score,
                "model_sha256": lane.model.sha256,
                "precision": rig.precision(lane),
                "messages": None if self._only_boxes else " ".join(t.name for t in task.topics),
                "size": f"{pictures[0].shape[1]}x{pictures[0].shape[0]}",
                "dds": benchmark_transport_name(plan.stock_dds),
                "pictures_sha256": digest.hexdigest(),
                "detections_per_frame": round(sum(map(len, self._found)) / len(pictures), 1),
            },
            "notes": [*lane.runner.notes],
            "paths": {},
        }

    def in_process(self) -> None:
        rig = self._rig
        if "process" not in self.parts:
            self._paced("the bare engine", {"floor": _bare_engine(rig)})
            return
        feeds: dict[str, Feed] = {
            "floor": _bare_engine(rig),
            "slot": rig.paced,
            "memory": partial(rig.paced, in_slot=False),
        }
        if self._only_boxes:
            feeds["usual"] = partial(serial, self._usual_bytes)
        self._paced("the bare engine and ours" + ", and the usual node" * self._only_boxes, feeds)
        with rig.lane.variant.stopwatch.timeline(_TIMELINE) as spans:
            rig.paced(_TIMELINE, None)
        self._report["stages_ms"] = {
            stage: round(median(s.end_ms - s.start_ms for s in spans if s.stage == stage), 4)
            for stage in STAGES
        }

    def throughput(self) -> None:
        log.info("Timing the bare engine and ours, flat out.")
        rig = self._rig
        feeds = {"floor_flat_out": _bare_engine(rig), "overlapped": rig.flooded}
        self._keep(alternate(feeds, self._flat_out(rig.flooded), None))
        with rig.lane.variant.stopwatch.timeline(_TIMELINE) as spans:
            rig.flooded(_TIMELINE)
        self._report["timeline"] = {
            "overlaps": overlaps(spans),
            "spans": [span._asdict() for span in spans],
        }

    def overload(self) -> None:
        log.info("Overloading the pipeline.")
        peak = self._report["paths"]["overlapped"]
        self._report["overload"] = stress.overload(self._rig, peak["frames"], peak["throughput_hz"])

    def int8(self) -> None:
        log.info("Timing the float and INT8 engines, flat out.")
        config, floats = self._rig.config, _bare_engine(self._rig)
        models = (replace(config.models[0], model=self._plan.int8_model),)
        with Rig(replace(config, models=models), self._pictures) as rig:
            feeds = {"float_engine": floats, "int8_engine": _bare_engine(rig)}
            self._keep(alternate(feeds, self._flat_out(floats), None))

    def memory(self) -> None:
        feeds = {}
        with ExitStack() as stack:
            for way in ("mapped", "copy"):
                config = replace(self._rig.config, memory=way)
                rig = stack.enter_context(Rig(config, self._pictures))
                self._agree(f"`memory: {way}`", rig.messages())
                feeds[f"slot_{way}"] = rig.paced
            self._paced("mapped memory and a copy", feeds)

    def topics(self) -> None:
        messages = [serialized(message) for message in self._typed]
        settings, feeds = settings_of(self._rig.config), {}
        with ExitStack() as stack:
            links = {k: stack.enter_context(linked(k, settings)) for k in ("hop", "ours", "usual")}
            for kind, link in links.items():
                replies = [link.ask(message)[0] for message in messages]
                if kind != "hop":
                    self._agree(f"The topic of {kind}", replies)
                feeds[f"topic_{kind}"] = partial(link.paced, messages)
            self._paced("topic to topic", feeds)

    def jpeg(self) -> None:
        messages, settings = jpeg_messages(self._pictures), settings_of(self._rig.config)
        with (
            linked("ours", settings | {"jpeg_decoder": "cpu"}, compressed=True) as cpu,
            linked("ours", settings | {"jpeg_decoder": "auto"}, compressed=True) as gpu,
        ):
            on_cpu = [read_detections(cpu.ask(message)[0]) for message in messages]
            self._agree("JPEG on the GPU", [gpu.ask(message)[0] for message in messages], on_cpu)
            feeds = {"jpeg_cpu": partial(cpu.paced, messages)}
            if gpu.counted(ON_CPU):
                self._report["notes"].append(_NO_GPU_JPEG)
            else:
                feeds["jpeg_gpu"] = partial(gpu.paced, messages)
            self._paced("JPEG", feeds)
        self._report["settings"]["jpeg_kib"] = sum(map(len, messages)) // len(messages) // 1024

    def _usual_bytes(self, number: int) -> bytes:
        return serialized(self._usual.on_image(self._typed[number % len(self._typed)]))

    def _agree(self, name: str, messages: Sequence[bytes], ours: Sequence[Found] = ()) -> None:
        theirs: list[Found] = [read_detections(message) for message in messages]
        check_agreement(name, ours or self._found, theirs, self._rig.lane.selection.score)

    def _flat_out(self, feed: Feed) -> int:
        """How many frames to send, since as many as a camera's would be over in an instant."""
        seconds = _FLAT_OUT_SHARE * self.frames / (self._plan.rate_hz or CAMERA_HZ)
        return max(self.frames, int(seconds * feed(8, None).figures().throughput_hz))

    def _paced(self, what: str, feeds: Mapping[str, Feed]) -> None:
        log.info("Timing %s.", what)
        self._keep(at_one_pace(feeds, self.frames, self._plan.rate_hz))

    def _keep(self, runs: Mapping[str, Sequence[Run]]) -> None:
        self._report["paths"] |= {name: asdict(pooled(blocks)) for name, blocks in runs.items()}


def _gives_only_boxes(task: Task) -> bool:
    """The usual node, and the probes on topics, know no other result."""
    return task.has_boxes and len(task.topics) == 1


def _bare_engine(rig: Rig) -> Feed:
    run_engine = rig.lane.variant.stopwatch.run_engine
    return partial(serial, lambda _: run_engine())


def overlaps(spans: Sequence[Span]) -> int:
    """The pairs of stages, of different frames, that ran at the same time."""
    return sum(
        a.frame != b.frame
        and a.stage != b.stage
        and max(a.start_ms, b.start_ms) < min(a.end_ms, b.end_ms)
        for a, b in combinations(spans, 2)
    )
