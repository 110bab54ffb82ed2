"""A recorded frame through the models and the scene, as the nodes would take it."""

import logging
import math
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from amr_trt.frames.errors import FrameError, UserError
from amr_trt.frames.frame import Frame
from amr_trt.frames.picture import Checks, glance, judge_picture
from amr_trt.frames.results import Detections, Result
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.serial import Failure, SerialPipeline
from amr_trt.replay.run import Perceiver, timed
from amr_trt.replay.scene.feed import Feed
from amr_trt.replay.scene.floor import describe_floor, floor_config
from amr_trt.replay.scene.lines import add_outputs, mask_keys
from amr_trt.replay.scene.problems import Problems
from amr_trt.replay.scene.settings import SceneSettings
from amr_trt.replay.scene.topics import choose_topics
from amr_trt.replay.store import Line, Seen, line_of
from amr_trt.scene.feet import Feet, find_feet
from amr_trt.scene.records import Floats, Ints
from amr_trt.scene.scene import Scene
from amr_trt.scene.tracking.reuse import Reuse
from amr_trt.scene.view import View
from amr_trt.sources.recording import BagRecording, Recording

log = logging.getLogger(__name__)

_FLOOR = "floor"  # What the scene calls the floor model, where that is not `model` itself.
_BLACK = "The frame is black, so nothing in it is measured. Uncover the lens, or light the scene."
_STALE = (
    "The speed limit fell to its lowest, as results were {:.2f} s apart. "
    "Lower `stride`, or raise `people_stale_s`."
)


class ScenePerceiver(Perceiver):
    """Give `perceive` each of `frames` before taking the next, which moves the scene's time on."""

    def __init__(self, source: Recording, config: PipelineConfig, settings: SceneSettings) -> None:
        self._settings, floor_model = settings, settings.config.floor_model
        apart = floor_config(config, floor_model)
        self._scene = Scene(
            replace(settings.config, floor_model=floor_model and _FLOOR),
            ("", _FLOOR) if apart else ("",),
            tracking=settings.tracking,
        )
        self._reuse, self._problems = Reuse(settings.config.bounded(settings.reuse)), Problems()
        self._faults: dict[str, list[str]] = {}  # By model, of its last inference.
        self._camera: dict[str, Any] = {}
        self._person_m = 0.0
        self._limited_ns: int | None = None
        self._tracks = self._predicted = self._oldest_ns = 0
        self._topics, self._feed = choose_topics(source, settings), None
        if isinstance(source, BagRecording) and any(self._topics):
            self._feed = Feed(source, self._topics, self._scene)
        super().__init__(self._feed or source, SerialPipeline(config))
        with ExitStack() as on_error:
            on_error.push(self)
            self._check(self.pipeline, "", bool(apart) or settings.config.track)
            self._floor = None
            if apart:
                self._floor = self.enter_context(SerialPipeline(apart))
                self._check(self._floor, _FLOOR)
                self._heads = self._floor.model.masks
            on_error.pop_all()

    def perceive(self, frame: Frame) -> Seen | Failure:
        floor = timed(self._floor, frame)[0] if self._floor else None
        if isinstance(floor, Failure):
            return floor
        started_ns = time.monotonic_ns()
        age_ns = self._reuse.reusable_age_ns(frame)
        ids: Ints | None
        if age_ns is None:
            if isinstance(result := timed(self.pipeline, frame)[0], Failure):
                return result
            ids = self._scene.track(result)
            self._reuse.inferred(frame)
        else:
            rows, ids = self._scene.predict("", frame)
            result = Result(frame, "", "", self.pipeline.model.labels, Detections(rows))
            self._predicted, self._oldest_ns = self._predicted + 1, max(self._oldest_ns, age_ns)
        latency_ms = (time.monotonic_ns() - started_ns) / 1e6

        line = line_of(result)
        if ids is not None:
            self._tracks = int(ids.max(initial=self._tracks))  # IDs count from 1.
            for detection, id in zip(line["detections"], ids.tolist(), strict=True):
                detection["id"] = id if id >= 0 else None
        if self._settings.reuse.enabled:
            line["age_ms"] = round((age_ns or 0) / 1e6, 3)
        if age_ns is None:  # A prediction holds nothing that has appeared since.
            self._measure(result, ids, line)
        if floor:
            line |= mask_keys(floor.detections.masks)
            self._measure(replace(floor, model=_FLOOR), None, line)
        if self._scene.config.speed_limit:
            line["speed_percent"] = round(self._scene.limit.percent(frame.stamp_ns / 1e9), 1)
            line["person_m"] = round(self._person_m, 3) if self._person_m < math.inf else None
        self._note_problems(frame, line)
        return Seen(result, line, latency_ms)

    def feet(self, frame: Frame, boxes: Floats) -> Feet | None:
        with suppress(FrameError):
            return find_feet(self._scene.view(frame), boxes)
        return None

    def describe(self) -> dict[str, Any]:
        reuse = {"predicted": self._predicted, "oldest_ms": round(self._oldest_ns / 1e6, 1)}
        about = {
            "scene": self._settings.unusual(),
            "topics": {key: t.name for key, t in self._topics._asdict().items() if t} or None,
            "floor_model": describe_floor(self._floor) if self._floor else None,
            "camera": self._camera or None,
            "tracks": self._tracks if self._scene.config.track else None,
            "reuse": reuse if self._settings.reuse.enabled else None,
            "problems": self._problems.figures(),
        }
        return super().describe() | {k: value for k, value in about.items() if value is not None}

    def _measure(self, result: Result, ids: Ints | None, line: Line) -> None:
        scene, frame = self._scene, result.frame
        if not scene.measures(result.model):
            return
        if judge_picture(glance(frame.image), Checks()):  # It would read as all clear.
            self._faults[result.model] = [_BLACK]
            return
        outputs = scene.process(result, ids)
        self._faults[result.model] = outputs.problems
        if outputs.speed_percent is not None:
            self._person_m = outputs.person_m
            last_ns, self._limited_ns = self._limited_ns, frame.stamp_ns
            if last_ns is not None and frame.stamp_ns - last_ns > scene.config.people_stale_s * 1e9:
                outputs.problems.append(_STALE.format((frame.stamp_ns - last_ns) / 1e9))
        with suppress(FrameError):  # With no view there are no outputs, and `problems` say why.
            view = scene.view(frame)
            self._camera = self._camera or _camera(view)
            add_outputs(line, outputs, view)

    def _note_problems(self, frame: Frame, line: Line) -> None:
        texts = [text for faults in self._faults.values() for text in faults]
        if self._feed and texts:  # An unreadable message is then the likelier cause.
            texts[:0] = self._feed.faults.values()
        elif self._feed:
            self._feed.faults.clear()
        for text in self._problems.add(texts, frame):
            log.warning("%s", text)
        if texts:
            line["problems"] = self._problems.latest

    def _check(self, pipeline: SerialPipeline, name: str, needs_boxes: bool = False) -> None:
        (lane,), config = pipeline.lanes.values(), self._scene.config
        boxes_placed = config.detections_3d or config.speed_limit
        boxes_placed |= config.obstacles and not config.depth
        if lane.model.masks and not name and (needs_boxes or boxes_placed):
            raise UserError(
                f"{lane.model.name} gives masks, and these settings need a detector as `model`. "
                "Give the segmentation model as `floor_model`."
            )
        self._scene.check(name, lane.model, lane.selection)


def _camera(view: View) -> dict[str, Any]:
    """Enough to tell that a calibration or a mount is another."""
    x_axis, y_axis, z_axis = view.mount[:3, :3].T.tolist()
    turns_rad = (
        math.atan2(-x_axis[2], -y_axis[2]),
        -math.asin(min(max(z_axis[2], -1), 1)),
        math.atan2(z_axis[1], z_axis[0]),
    )
    return {
        "focal_px": view.lens.focal.round(1).tolist(),
        "xyz_m": (view.mount[:3, 3].round(3) + 0.0).tolist(),
        "rpy_deg": [round(math.degrees(turn), 2) + 0.0 for turn in turns_rad],
    }
