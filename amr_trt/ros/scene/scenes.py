"""The perceiver and its topics, joined to a pipeline. Imported only where a scene is turned on."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from time import monotonic

from rclpy.node import Node

from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.ros.intake import Intake
from amr_trt.ros.names import camera_info_topic, is_remapped, topic_name
from amr_trt.ros.outlet import Outlet
from amr_trt.ros.scene.camera import SceneTopics
from amr_trt.ros.scene.robot import RobotTopics
from amr_trt.ros.scene.route import SceneRoute
from amr_trt.ros.scene.settings import SceneSettings
from amr_trt.scene.perceiver import CameraSetup, Perceiver

log = logging.getLogger(__name__)


def open_scenes(
    stack: ExitStack,
    node: Node,
    scenes: Mapping[str, SceneSettings],
    pipeline: Pipeline,
    intakes: Sequence[Intake],
    outlets: Mapping[tuple[str, str], Outlet],
) -> tuple[RobotTopics, dict[str, SceneTopics], dict[tuple[str, str], SceneRoute]]:
    """What they share, and then by camera, and by camera and model. `stack` closes them."""
    intakes = [intake for intake in intakes if intake.config.name in scenes]
    # Detectors come first, since the first is the default `object_model`.
    lanes = sorted(pipeline.lanes.values(), key=lambda lane: not lane.model.task.has_boxes)
    fed = {
        camera: {
            lane.config.name: (lane, route)
            for lane in lanes
            for route in lane.routes
            if route.camera.name == camera
        }
        for camera in scenes
    }
    setups = {}
    for intake in intakes:
        config, own = intake.config, scenes[intake.config.name]
        setups[config.name] = CameraSetup(
            own.scene,
            [*fed[config.name]],
            config.checks,
            own.tracking,
            own.reuse,
            intake.feed.loops,
        )
    robot = RobotTopics(node, Perceiver(setups, monotonic), pipeline.scheduler.fail)
    stack.callback(robot.close)
    cameras, routes = {}, {}
    for intake in intakes:
        camera, feed = intake.config.name, intake.feed
        settings, image_topic = scenes[camera], "" if intake.config.source else intake.name
        info = settings.camera_info_topic or camera_info_topic(node, camera, image_topic)
        cameras[camera] = topics = SceneTopics(node, camera, robot, info, settings.depth_topic)
        if is_remapped(node, depth := topic_name(camera, "depth")) and not settings.scene.depth:
            log.warning("The topic `%s` is remapped, but not read. Set `depth` to true.", depth)
        stack.callback(topics.close)
        if any(robot.perceiver.measures(camera, model) for model in fed[camera]):
            feed.scene = topics.sight
        for model, (lane, route) in fed[camera].items():
            outlet, reuses = outlets[camera, model], settings.reuse.enabled
            routes[camera, model] = SceneRoute(lane, route, outlet, robot, reuses)
    return robot, cameras, routes
