"""What the incident recorder learns from a pipeline. It reads no topic itself, but observes."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from rclpy.publisher import Publisher
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CameraInfo

from amr_trt.core.frame import Frame
from amr_trt.core.results import Result
from amr_trt.core.sensor import CameraConfig
from amr_trt.core.task import ResultTopic
from amr_trt.pipeline.config import BUILDER_OPTIONS
from amr_trt.pipeline.pipeline import why_no_people
from amr_trt.pipeline.routes import Lane
from amr_trt.pipeline.update.state import file_of
from amr_trt.ros.calibration import info_message
from amr_trt.ros.names import reading_topic, topic_name
from amr_trt.ros.wiring import StageNodes, Wiring
from amr_trt.sensors.camera.compressed import CompressedPicture
from amr_trt.sensors.camera.messages import (
    CAMERA_INFO,
    COMPRESSED_IMAGE,
    IMAGE,
    TF,
    pack_compressed,
)
from amr_trt.sensors.lidar.config import lidar_keys
from amr_trt.sensors.lidar.messages import LASER_SCAN, MOST_BYTES
from amr_trt.sources.bags.incidents import JOINT_SCENE, Setup
from amr_trt.sources.bags.message import Topic
from amr_trt.sources.bags.ring import Entry, Ring
from amr_trt.tasks.boxes.masking import PeopleSearch

if TYPE_CHECKING:
    from amr_trt.ros.scene.scenes import Scenes

_BULKY = ("/wipe", "/clearing", "/floor_grid")  # They are kept only with their frames.
_MOST_STATIC = 1024
_CAMERA_KEYS = ("bit_depth", "covered_s", "frozen_s")


class Taps:
    """It outlasts its pipeline, so that an incident that is saved after a cleanup is whole."""

    def __init__(
        self, ring: Ring, wiring: Wiring, nodes: StageNodes, search: PeopleSearch | None
    ) -> None:
        """With a `search`, the ring also gets each frame's people."""
        self._ring, self._postprocess, self._search = ring, nodes.postprocess, search
        self._wiring: Wiring | None = wiring
        # The topic under which each camera's frames are saved, even if they come from a device.
        self._images: dict[str, str] = {
            camera.name: nodes.preprocess.resolve_topic_name(reading_topic(camera))
            for camera in wiring.pipeline.config.cameras
        }
        routes = wiring.scenes.routes if wiring.scenes else {}
        self._predicted = {key: route.predicted_ns for key, route in routes.items()}
        self._running: list[object] = []
        self._setups: dict[tuple[str, str], tuple[Setup, int]] = {}  # And since when.
        self._tap_models(wiring)
        if wiring.scenes:
            self._tap_scenes(wiring.scenes)
        self.notice_changes()

    def let_go(self) -> None:
        """Of the pipeline. The subscriptions end with it, as they hold nothing but the ring."""
        self.notice_changes()
        self._wiring = None

    def notice_changes(self) -> None:
        """An update, a swap to INT8 or a new `score`. Call it often."""
        if (wiring := self._wiring) is None:
            return
        lanes = wiring.pipeline.lanes.values()
        running: list[object] = [(id(lane.variant), lane.updates, lane.selection) for lane in lanes]
        running += [route.camera.turn_deg for lane in lanes for route in lane.routes]
        if running != self._running:
            setups = {}
            for camera in wiring.pipeline.config.cameras:
                for name, setup in self._describe(wiring, camera).items():
                    before = self._setups.get(key := (camera.name, name))
                    setups[key] = (
                        before if before and before[0] == setup else (setup, monotonic_ns())
                    )
            self._running, self._setups = running, setups

    def setups(self, entries: Sequence[Entry]) -> list[Setup]:
        """For an incident of these `entries`. A camera's first is the one that its scene uses."""
        self.notice_changes()
        setups = []
        for rank, (key, (setup, since_ns)) in enumerate(self._setups.items()):
            frames = [entry for entry in entries if entry.topic.name == setup.settings["topic"]]
            earlier = tuple(frame.stamp_ns for frame in frames if frame.arrived_ns < since_ns)
            predicted = {frame.stamp_ns for frame in frames} & set(self._predicted.get(key, ()))
            thinned_s = max((frame.covers_ns for frame in frames), default=0) / 1e9
            setup = replace(setup, earlier_ns=earlier, predicted_ns=tuple(predicted))
            setups.append(replace(setup, thinned_s=thinned_s, rank=rank))
        return setups

    def unmaskable(self) -> str:
        """Why some camera's frames cannot be masked, if that is so."""
        if not ((wiring := self._wiring) and self._search):
            return ""
        for camera, topic in self._images.items():
            if why := why_no_people(self._search, [wiring.pipeline], camera):
                return f"Incidents will hold no frame of {topic}. {why}"
        return ""

    def stamps_in_use(self) -> set[int]:
        """Of the frames that the models work on, or last did."""
        lanes = wiring.pipeline.lanes.values() if (wiring := self._wiring) else ()
        frames = (slot.frame for lane in lanes for slot in lane.runner.slots)
        return {frame.stamp_ns for frame in frames}

    def _tap_models(self, wiring: Wiring) -> None:
        ring = self._ring
        # Cameras that share a topic must not give the bag each frame twice.
        for name, intake in {self._images[i.config.name]: i for i in wiring.intakes}.items():
            if intake.config.source:
                intake.feed.offered.subscribe(partial(_add_frame, ring, name))
            else:
                intake.messages.subscribe(partial(_add_reading, ring, name))
        for (camera, _), outlet in wiring.outlets.items():
            outlet.messages.subscribe(partial(_add_result, ring, self._images[camera]))
        if self._search:
            wiring.pipeline.scheduler.results.subscribe(partial(_add_people, ring, self._images))

    def _tap_scenes(self, scenes: "Scenes") -> None:
        ring, cameras, masks = self._ring, scenes.cameras, bool(self._search)
        tf, static = (Topic(self._topic("", name), TF) for name in ("/tf", "/tf_static"))
        scenes.robot.heard_tf.subscribe(_TransformTap(ring, tf, static).add)
        scenes.robot.sent.subscribe(partial(_add_output, ring, ""))
        for camera, scene in cameras.items():
            scene.publishers.sent.subscribe(partial(_add_output, ring, self._images[camera]))
            if name := scene.inputs.get("camera_info"):
                scene.heard_info.subscribe(partial(_add_info, ring, name))
            if scene.config.calibration and (info := scene.camera.info):
                _add_info(ring, self._topic(camera, "calibration"), info_message(info))
        placing = [name for name, scene in cameras.items() if scene.config.places_objects]
        ranged = [*dict.fromkeys(self._images[name] for name in placing or [*cameras][:1])]
        for lidar in scenes.lidars.values():
            lidar.publishers.sent.subscribe(partial(_add_output, ring, ranged[0]))
            lidar.heard.subscribe(partial(_add_sweep, ring, lidar.tally.name, ranged, masks))
        depths = {s.inputs["depth"]: name for name, s in cameras.items() if "depth" in s.inputs}
        for name, camera in depths.items():
            add = partial(_add_depth, ring, name, self._images[camera])
            cameras[camera].heard_depth.subscribe(add)

    def _describe(self, wiring: Wiring, camera: CameraConfig) -> dict[str, Setup]:
        """By model. No address of a camera is among the settings."""
        scenes = wiring.scenes
        scene = scenes.settings.get(camera.name) if scenes else None
        lanes = [
            lane
            for name, lane in wiring.pipeline.lanes.items()
            if (camera.name, name) in wiring.outlets
        ]
        placing = [*scenes.robot.perceiver.scene(camera.name).detectors] if scenes and scene else []
        placed = placing[0] if placing else ""
        lanes.sort(key=lambda lane: (not lane.model.task.has_boxes, lane.config.name != placed))
        setups, whole = {}, {}
        for lane in lanes:
            name, used, settings = lane.config.name, {"model": lane}, {}
            if scene and scene.scene.track and lane.model.task.has_boxes:
                settings = {"track": True, **asdict(scene.tracking), **asdict(scene.reuse)}
            if scenes and scene and lane is lanes[0]:
                settings = asdict(scene.scene) | {"track": False} | settings
                inputs = scenes.cameras[camera.name].inputs
                settings |= {f"{key}_topic": topic for key, topic in inputs.items()}
                if settings.pop("calibration"):
                    settings["camera_info_topic"] = self._topic(camera.name, "calibration")
                if lidars := scenes.lidars.values():
                    settings["lidars"] = [
                        lidar_keys(replace(each.config, topic=each.tally.name)) for each in lidars
                    ]
                if scene.scene.places_objects:
                    whole = settings | ({} if scene.scene.free_space else {"floor_model": ""})
                # One model alone cannot repeat these.
                if whole and (len(placing) > 1 or scene.scene.depth_model):
                    settings |= dict.fromkeys(("detections_3d", "obstacles", "speed_limit"), False)
                    settings |= {"depth": False, "depth_topic": "", JOINT_SCENE: True}
                names = ("", settings.pop("floor_model"))
                if scene.scene.free_space:
                    used["floor_model"] = next(each for each in lanes if each.config.name in names)
            # The turn that the pose gave, so that a replay with no scene has it too.
            settings["rotation"] = wiring.pipeline.scheduler.sensor(camera.name).config.turn_deg
            settings |= {key: getattr(camera, key) for key in _CAMERA_KEYS}
            settings |= {key: _model_file(wiring, each) for key, each in used.items()}
            settings |= _running(wiring, lane) | {"topic": self._images[camera.name]}
            masks = {
                head: self._topic(topic_name(camera.name, each.config.name), f"{head}/mask")
                for each in used.values()
                for head in each.model.task.mask_labels
            }
            hashes = {key: each.model.sha256 for key, each in used.items()}
            boxes = wiring.outlets[camera.name, name].topic * lane.model.task.has_boxes
            setups[name] = setup = Setup(camera.name, settings, hashes, boxes, masks, model=name)
            if scenes and whole and scenes.robot.perceiver.measures(camera.name, name):
                setups[name] = replace(setup, scene=whole)
        return setups

    def _topic(self, prefix: str, name: str) -> str:
        return str(self._postprocess.resolve_topic_name(topic_name(prefix, name)))


def _running(wiring: Wiring, lane: Lane) -> dict[str, Any]:
    model, selection, pipeline = lane.model, lane.selection, wiring.pipeline
    labels = dict(enumerate(model.labels))
    return {
        **{key: getattr(lane.config, key) for key in ("precision", *BUILDER_OPTIONS)},
        "backend": pipeline.backend.name,
        "optimization_level": pipeline.config.optimization_level,
        "score": selection.score,
        "iou": selection.iou,
        "classes": [labels.get(number, "") for number in sorted(selection.classes or ())],
        "class_scores": [f"{labels.get(n, '')}={score}" for n, score in selection.class_scores],
        "prompts": list(model.prompts),
    }


def _model_file(wiring: Wiring, lane: Lane) -> str:
    name = file_of(lane.config, lane.updates, lane.variant is not lane.configured)
    if not lane.updates and "/" not in name and not os.path.isfile(name):
        return name  # One of ours.
    folder = wiring.pipeline.config.model_folder if lane.updates else ""
    return os.path.abspath(os.path.join(os.path.expanduser(folder), os.path.expanduser(name)))


def _add_frame(ring: Ring, name: str, frame: Frame) -> None:
    """Of a camera in this process. A JPEG is kept as it came."""
    if isinstance(frame.compressed, CompressedPicture):
        message = pack_compressed(frame, frame.compressed)
        ring.add_image(Topic(name, COMPRESSED_IMAGE), message, arrived_ns=frame.arrived_ns)
    else:
        ring.add_frame(Topic(name, IMAGE), frame)


def _add_reading(
    ring: Ring, name: str, message: bytes | memoryview, type: str, arrived_ns: int
) -> None:
    if isinstance(message, memoryview):
        ring.add_copy(Topic(name, type), message, arrived_ns)
    else:
        ring.add_image(Topic(name, type), message, arrived_ns=arrived_ns)


def _add_people(ring: Ring, images: dict[str, str], result: Result) -> None:
    if result.people is not None:
        ring.add_people(images[result.camera], result.frame, result.people)


def _add_depth(ring: Ring, name: str, camera: str, message: bytes | memoryview, type: str) -> None:
    ring.add_image(Topic(name, type), bytes(message), camera)


def _add_sweep(
    ring: Ring, name: str, cameras: list[str], masks: bool, message: bytes | memoryview, type: str
) -> None:
    """A dense cloud shows people as depth does, and cannot be masked. Scans are small."""
    if type == LASER_SCAN:
        ring.add(Topic(name, type), bytes(message))
    elif not masks and len(message) <= MOST_BYTES:
        ring.add_shared(Topic(name, type), bytes(message), cameras)


def _add_info(ring: Ring, name: str, message: CameraInfo) -> None:
    ring.add(Topic(name, CAMERA_INFO), serialize_message(message), latched=True)


def _add_result(ring: Ring, camera: str, topic: ResultTopic, name: str, message: bytes) -> None:
    """A costly one, such as a mask, is kept only with its frame."""
    ring.add_result(Topic(name, topic.type), message, camera, topic.costly)


def _add_output(ring: Ring, camera: str, publisher: Publisher, message: Any) -> None:
    kind = publisher.msg_type
    topic = Topic(publisher.topic_name, f"{kind.__module__.partition('.')[0]}/msg/{kind.__name__}")
    data = message if isinstance(message, bytes) else serialize_message(message)
    if topic.name.endswith(_BULKY):
        ring.add_image(topic, data, camera)
    else:
        ring.add(topic, data)


class _TransformTap:
    """Each static message holds every frame so far, since a player latches only its last ones."""

    def __init__(self, ring: Ring, changing: Topic, static: Topic) -> None:
        self._ring, self._changing, self._static = ring, changing, static
        self._frames: dict[str, Any] = {}

    def add(self, static: bool, message: Any) -> None:
        if not static:
            self._ring.add(self._changing, serialize_message(message))
        elif [transform for transform in message.transforms if self._is_news(transform)]:
            whole = type(message)(transforms=[*self._frames.values()])
            self._ring.add(self._static, serialize_message(whole), latched=True)

    def _is_news(self, new: Any) -> bool:
        """It is remembered either way."""
        old = self._frames.pop(new.child_frame_id, None)
        self._frames[new.child_frame_id] = new
        if len(self._frames) > _MOST_STATIC:
            del self._frames[next(iter(self._frames))]
        return not old or (old.header.frame_id, old.transform) != (
            new.header.frame_id,
            new.transform,
        )
