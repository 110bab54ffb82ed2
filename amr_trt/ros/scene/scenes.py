"""The perceiver, joined to a pipeline. This is imported only where a scene is turned on.

A model's thread makes a sighting of each result while the pixels last, and posts it to the
perceiver's thread, which publishes what follows from it.
"""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from time import monotonic, monotonic_ns
from typing import NamedTuple

from rclpy.node import Node

from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.options import AUTO
from amr_trt.core.results import Result, threshold
from amr_trt.model.description import Choices
from amr_trt.pipeline.health.camera import Sight
from amr_trt.pipeline.health.feed import Feed
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.pipeline.routes import Lane, Route
from amr_trt.pipeline.scheduler import Scheduler, StandIn
from amr_trt.ros.names import camera_info_topic, is_remapped, topic_name
from amr_trt.ros.scene.camera import SceneTopics
from amr_trt.ros.scene.lidar import LidarTopics
from amr_trt.ros.scene.robot import RobotTopics
from amr_trt.ros.scene.settings import SceneSettings
from amr_trt.scene.events import Output, Tracked
from amr_trt.scene.lidars import lidar_setups
from amr_trt.scene.mounted_camera import MountedCamera
from amr_trt.scene.perceiver import CameraSetup, Perceiver

log = logging.getLogger(__name__)


class ResultsOut(NamedTuple):
    """Where one camera's results from one model are published."""

    publish: Callable[[Result, Sequence[int]], None]  # With each box's track.
    keep: Callable[[Frame], None]  # For the overlay, which needs the pixels while they last.


class Scenes:
    """Every camera's scene and every lidar, around one perceiver. `stack` closes them."""

    def __init__(
        self,
        stack: ExitStack,
        node: Node,
        settings: Mapping[str, SceneSettings],
        pipeline: Pipeline,
        feeds: Mapping[str, Feed],
        outs: Mapping[tuple[str, str], ResultsOut],
        numeric: bool,
    ) -> None:
        self.settings = settings
        self.cameras: dict[str, SceneTopics] = {}
        self.lidars: dict[str, LidarTopics] = {}
        self.routes: dict[tuple[str, str], SceneRoute] = {}  # By camera and model.
        self.sights: dict[str, Sight] = {}  # For health, of the cameras whose scene measures.
        self.stand_ins: dict[Route, StandIn] = {}  # For the scheduler.

        fed = {camera: _fed_by(camera, pipeline) for camera in settings}
        setups = {}
        for camera, own in settings.items():
            checks, loops = feeds[camera].sensor.config.checks, feeds[camera].loops
            models = [*fed[camera]]
            setups[camera] = CameraSetup(own.scene, models, checks, own.tracking, own.reuse, loops)
        lidars = lidar_setups(pipeline.config.lidars, [own.scene for own in settings.values()])
        perceiver = Perceiver(setups, monotonic, lidars)
        perceiver.use_gpu(pipeline.backend.job)
        self.robot = RobotTopics(node, perceiver, pipeline.scheduler.fail)
        stack.callback(self.robot.close)

        for name, setup in lidars.items():
            self.lidars[name] = LidarTopics(node, setup, self.robot)
            stack.callback(self.lidars[name].close)
        for camera, own in settings.items():
            topics = _open_topics(node, feeds[camera], own, self.robot, numeric)
            self.cameras[camera] = topics
            stack.callback(topics.close)
            if feeds[camera].sensor.config.rotation == AUTO:
                turn = partial(_turn_upright, pipeline.scheduler, camera, topics.camera)
                stack.callback(feeds[camera].arriving.subscribe(turn))
            if any(perceiver.measures(camera, model) for model in fed[camera]):
                self.sights[camera] = topics.sight
            for model, (lane, route) in fed[camera].items():
                joined = SceneRoute(camera, lane, outs[camera, model], self.robot)
                self.routes[camera, model] = joined
                if joined.tracks:
                    stack.callback(perceiver.outputs.subscribe(joined.publish_tracked))
                    if own.reuse.enabled:
                        self.stand_ins[route] = joined.stand_in

    def start(self) -> None:
        for topics in self.cameras.values():
            topics.start()
        for lidar in self.lidars.values():
            lidar.start()

    def stop(self) -> None:
        for topics in self.cameras.values():
            topics.stop()
        for lidar in self.lidars.values():
            lidar.stop()
        self.robot.worker.pause()

    def check(self, choices: Choices) -> None:
        """Whether every scene can work with these, which has all the models."""
        for route in self.routes.values():
            route.check(choices)


class SceneRoute:
    """One camera's results from one model, on their way from the model's thread to the perceiver.

    The scheduler never calls `publish` and `stand_in` at the same time.
    """

    def __init__(self, camera: str, lane: Lane, out: ResultsOut, robot: RobotTopics) -> None:
        self._lane, self._out, self._robot = lane, out, robot
        self._perceiver, self._worker = robot.perceiver, robot.worker
        self._camera, self._model = self._names = camera, lane.config.name
        self.inference_ages_ns: deque[int] = deque(maxlen=256)
        self.predicted_ns: deque[int] = deque(maxlen=2**14)  # Stamps, for an incident to name.
        config, task = self._perceiver.scene(camera).config, lane.model.task
        if config.free_space and self._model in ("", config.floor_model) and not task.mask_labels:
            raise UserError(
                f"`floor_model` means {lane.model.name}, which gives no masks. It loads no model: "
                "list a segmentation model in the inference node's `models`, and give that name."
            )
        self.check({self._model: (lane.model, lane.selection)})
        self.tracks = config.track and task.has_boxes

    def check(self, choices: Choices) -> None:
        self._perceiver.check(*self._names, choices)
        model, selection = choices[self._model]
        old = self._lane.selection.by_label(self._lane.model.labels)
        new = selection.by_label(model.labels)
        for label in self._perceiver.scene(self._camera).config.slowing:
            if label in model.labels:
                scores = threshold(old, label), threshold(new, label)
                self._perceiver.check_score(*self._names, *scores, label)

    def publish(self, result: Result) -> None:
        """Boxes that get tracks go out from the perceiver's thread, and all else from here."""
        if not self.tracks:
            self._out.publish(result, ())
        if self.tracks or self._perceiver.measures(*self._names):
            at_s, age_s = result.frame.arrived_ns / 1e9, self._age_s(result.frame)
            sighting = self._perceiver.sighting(result, self._lane.selection, at_s, age_s)
            sighting.result = (
                replace(result, frame=result.frame.hollow()) if self.tracks else result
            )
            self._worker.post(self._camera, sighting)

    def stand_in(self, frame: Frame) -> bool:
        """Whether the tracks answer for this frame."""
        labels, selection = self._lane.model.labels, self._lane.selection
        sighting = self._perceiver.stand_in(frame, *self._names, labels, selection)
        self.inference_ages_ns.append((sighting and sighting.reused_ns) or 0)
        if sighting:
            self.predicted_ns.append(frame.stamp_ns)
            sighting.result = replace(sighting.result, frame=frame.hollow())
            self._worker.post(self._camera, sighting)
            self._out.keep(frame)
        return sighting is not None

    def publish_tracked(self, output: Output) -> None:
        if (
            isinstance(output, Tracked)
            and (output.result.camera, output.result.model) == self._names
        ):
            self._out.publish(output.result, output.ids.tolist())

    def _age_s(self, frame: Frame) -> float:
        """At its arrival. The time that the model took counts neither for it nor against it."""
        age_ns = self._robot.now_ns() - frame.stamp_ns
        return min(age_ns, max(age_ns - (monotonic_ns() - frame.arrived_ns), 0)) / 1e9


def _turn_upright(scheduler: Scheduler, name: str, camera: MountedCamera, frame: Frame) -> None:
    scheduler.turn(name, camera.upright(frame))


def _fed_by(camera: str, pipeline: Pipeline) -> dict[str, tuple[Lane, Route]]:
    """By model. Detectors come first, since the first is the default `object_model`."""
    return {
        lane.config.name: (lane, route)
        for lane in sorted(pipeline.lanes.values(), key=lambda lane: not lane.model.task.has_boxes)
        for route in lane.routes
        if route.camera.name == camera
    }


def _open_topics(
    node: Node, feed: Feed, settings: SceneSettings, robot: RobotTopics, numeric: bool
) -> SceneTopics:
    camera = feed.sensor.config
    if is_remapped(node, depth := topic_name(camera.name, "depth")) and not settings.scene.depth:
        log.warning("The topic `%s` is remapped, but not read. Set `depth` to true.", depth)
    image_topic = "" if camera.source else feed.name
    info_topic = settings.camera_info_topic or camera_info_topic(node, camera.name, image_topic)
    return SceneTopics(node, camera.name, robot, info_topic, settings.depth_topic, numeric)
