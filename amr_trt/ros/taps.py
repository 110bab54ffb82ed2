"""What the incident recorder learns from a pipeline. It adds no subscription of its own."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from time import monotonic_ns
from typing import Any
from weakref import ref

from rclpy.node import Node
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CameraInfo

from amr_trt.core.sensor import CameraConfig
from amr_trt.pipeline.config import BUILDER_OPTIONS
from amr_trt.pipeline.routes import Lane
from amr_trt.pipeline.update.state import file_of
from amr_trt.ros.names import topic_name
from amr_trt.ros.wiring import Wiring
from amr_trt.sensors.camera.messages import CAMERA_INFO, COMPRESSED_IMAGE, IMAGE, TF
from amr_trt.sources.bags.incidents import Setup
from amr_trt.sources.bags.message import Topic
from amr_trt.sources.bags.ring import Entry, Ring
from amr_trt.tasks.boxes.messages import DETECTIONS

_SCENE_INPUTS = {"CameraInfo": CAMERA_INFO, "TFMessage": TF}
_BULKY = ("/wipe", "/clearing", "/floor_grid")  # They are kept only with their frames.
_MOST_STATIC = 1024
_CAMERA_KEYS = ("rotation", "bit_depth", "covered_s", "frozen_s")


class Taps:
    """It outlasts its pipeline, so that an incident that is saved after a cleanup is whole."""

    def __init__(self, ring: Ring, wiring: Wiring, preprocess: Node, postprocess: Node) -> None:
        self._ring, self._wiring, self._postprocess = ring, ref(wiring), postprocess
        self._images = {
            intake.config.name: preprocess.resolve_topic_name(
                topic_name(intake.config.name, "image")
            )
            if intake.config.source
            else intake.name
            for intake in wiring.intakes
        }
        self._predicted = {key: route.predicted_ns for key, route in wiring.scene_routes.items()}
        self._running: list[object] = []
        self._setups: dict[tuple[str, str], tuple[Setup, int]] = {}  # And since when.
        self._tap_models(wiring)
        self._tap_scenes(wiring)
        ring.in_use = self._in_use
        self.notice_changes()

    def notice_changes(self) -> None:
        """An update, a swap to INT8 or a new `score`. Call it often."""
        if (wiring := self._wiring()) is None:
            return
        lanes = wiring.pipeline.lanes.values()
        running: list[object] = [(id(lane.variant), lane.updates, lane.selection) for lane in lanes]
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
        for key, (setup, since_ns) in self._setups.items():
            frames = [entry for entry in entries if entry.topic.name == setup.settings["topic"]]
            earlier = tuple(frame.stamp_ns for frame in frames if frame.arrived_ns < since_ns)
            predicted = {frame.stamp_ns for frame in frames} & set(self._predicted.get(key, ()))
            thinned_s = max((frame.covers_ns for frame in frames), default=0) / 1e9
            setups.append(
                replace(
                    setup, earlier_ns=earlier, predicted_ns=tuple(predicted), thinned_s=thinned_s
                )
            )
        return setups

    def _in_use(self) -> set[int]:
        lanes = wiring.pipeline.lanes.values() if (wiring := self._wiring()) else ()
        frames = (slot.frame for lane in lanes for slot in lane.runner.slots)
        return {frame.stamp_ns for frame in frames}

    def _tap_models(self, wiring: Wiring) -> None:
        ring = self._ring
        # Cameras that share a topic must not give the bag each frame twice.
        for name, intake in {self._images[i.config.name]: i for i in wiring.intakes}.items():
            if intake.config.source:
                intake.feed.tap = partial(ring.add_frame, Topic(name, IMAGE))
            else:
                intake.tap = _images(ring, name)
                intake.landed_tap = partial(ring.add_copy, Topic(name, IMAGE))
        for (camera, model), outlet in wiring.outlets.items():
            masks = not wiring.pipeline.lanes[model].model.task.has_boxes
            outlet.tap = _results(ring, self._images[camera], masks)

    def _tap_scenes(self, wiring: Wiring) -> None:
        ring = self._ring
        for camera, scene in wiring.scenes.items():
            scene.publishers.tap = scene.robot.limit_tap = partial(
                _output, ring, self._images[camera]
            )
            if scene.config.calibration:
                info = _calibration(scene.config.calibration, scene.config.rectified)
                ring.add(Topic(self._topic(camera, "calibration"), CAMERA_INFO), info, True)
        depths = {
            s.inputs["depth"]: name for name, s in wiring.scenes.items() if "depth" in s.inputs
        }
        for depth, camera in depths.items():
            wiring.scenes[camera].depth_tap = _images(ring, depth, self._images[camera])
        for subscription in self._postprocess.subscriptions:
            if type := _SCENE_INPUTS.get(subscription.msg_type.__name__):
                topic = Topic(subscription.topic_name, type)
                static = (
                    type == TF and subscription.qos_profile.durability.name == "TRANSIENT_LOCAL"
                )
                record = _static if static else _changing
                subscription.callback = record(ring, topic, subscription.callback)

    def _describe(self, wiring: Wiring, camera: CameraConfig) -> dict[str, Setup]:
        """By model. No address of a camera is among the settings."""
        scene = wiring.scene_settings.get(camera.name)
        lanes = [
            lane
            for name, lane in wiring.pipeline.lanes.items()
            if (camera.name, name) in wiring.outlets
        ]
        placed = scene.scene.object_model if scene else ""
        lanes.sort(key=lambda lane: (not lane.model.task.has_boxes, lane.config.name != placed))
        setups = {}
        for lane in lanes:
            used, settings = {"model": lane}, {}
            if scene and scene.scene.track and lane.model.task.has_boxes:
                settings = {"track": True, **asdict(scene.tracking), **asdict(scene.reuse)}
            if scene and lane is lanes[0]:
                settings = asdict(scene.scene) | {"track": False} | settings
                inputs = wiring.scenes[camera.name].inputs
                settings |= {f"{key}_topic": topic for key, topic in inputs.items()}
                if settings.pop("calibration"):
                    settings["camera_info_topic"] = self._topic(camera.name, "calibration")
                names = ("", settings.pop("floor_model"))
                if scene.scene.free_space:
                    used["floor_model"] = next(each for each in lanes if each.config.name in names)
            settings |= {key: getattr(camera, key) for key in _CAMERA_KEYS}
            settings |= {key: _model_file(wiring, each) for key, each in used.items()}
            settings |= _running(wiring, lane) | {"topic": self._images[camera.name]}
            masks = {
                head: self._topic(topic_name(camera.name, each.config.name), f"{head}/mask")
                for each in used.values()
                for head in each.model.task.mask_labels
            }
            hashes = {key: each.model.sha256 for key, each in used.items()}
            boxes = wiring.outlets[camera.name, lane.config.name].topic * lane.model.task.has_boxes
            setups[lane.config.name] = Setup(camera.name, settings, hashes, boxes, masks)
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
    }


def _model_file(wiring: Wiring, lane: Lane) -> str:
    name = file_of(lane.config, lane.updates, lane.variant is not lane.configured)
    if not lane.updates and "/" not in name and not os.path.isfile(name):
        return name  # One of ours.
    folder = wiring.pipeline.config.model_folder if lane.updates else ""
    return os.path.abspath(os.path.join(os.path.expanduser(folder), os.path.expanduser(name)))


def _calibration(file: str, rectified: bool) -> bytes:
    """As the message that it stands in for, which any player of the bag can use."""
    from amr_trt.scene.lens import read_calibration

    info = read_calibration(Path(file).expanduser(), rectified)
    message = CameraInfo(width=info.width, height=info.height, d=info.d)
    message.distortion_model = info.distortion_model
    message.k, message.p = (*info.k, *[0.0] * 9)[:9], info.p or [0.0] * 12
    return bytes(serialize_message(message))


def _images(ring: Ring, name: str, camera: str = "") -> Callable[[bytes, bool], None]:
    raw, packed = Topic(name, IMAGE), Topic(name, COMPRESSED_IMAGE)
    return lambda message, compressed: ring.add_image(
        packed if compressed else raw, message, camera
    )


def _results(ring: Ring, camera: str, masks: bool) -> Callable[[str, bytes], None]:
    type = IMAGE if masks else DETECTIONS
    return lambda name, message: ring.add_result(Topic(name, type), message, camera, masks)


def _output(ring: Ring, camera: str, publisher: Any, message: Any) -> None:
    kind = publisher.msg_type
    topic = Topic(publisher.topic_name, f"{kind.__module__.partition('.')[0]}/msg/{kind.__name__}")
    data = message if isinstance(message, bytes) else serialize_message(message)
    if topic.name.endswith(_BULKY):
        ring.add_image(topic, data, camera)
    else:
        ring.add(topic, data)


def _changing(ring: Ring, topic: Topic, callback: Callable[[Any], None]) -> Callable[[Any], None]:
    def receive(message: Any) -> None:
        callback(message)
        ring.add(topic, serialize_message(message), latched=topic.type == CAMERA_INFO)

    return receive


def _static(ring: Ring, topic: Topic, callback: Callable[[Any], None]) -> Callable[[Any], None]:
    """Each message holds every frame so far, since a player latches only its last ones."""
    frames: dict[str, Any] = {}

    def receive(message: Any) -> None:
        callback(message)
        changed = False
        for new in message.transforms:
            old = frames.pop(new.child_frame_id, None)
            changed |= not old or (old.header.frame_id, old.transform) != (
                new.header.frame_id,
                new.transform,
            )
            frames[new.child_frame_id] = new
            if len(frames) > _MOST_STATIC:
                del frames[next(iter(frames))]
        if changed:
            ring.add(topic, serialize_message(type(message)(transforms=[*frames.values()])), True)

    return receive
