"""Every camera's scene, joined to a pipeline. Imported only where one is turned on."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Literal

from rclpy.node import Node

from amr_trt.frames.health import Fault, Problem
from amr_trt.pipeline.pipeline import Pipeline
from amr_trt.ros.intake import Intake
from amr_trt.ros.names import camera_info_topic, is_remapped, topic_name
from amr_trt.ros.outlet import Outlet
from amr_trt.ros.scene.camera import SceneTopics
from amr_trt.ros.scene.robot import RobotTopics
from amr_trt.ros.scene.route import SceneRoute
from amr_trt.ros.scene.settings import SceneSettings

log = logging.getLogger(__name__)


def open_scenes(
    stack: ExitStack,
    node: Node,
    scenes: Mapping[str, SceneSettings],
    pipeline: Pipeline,
    intakes: Sequence[Intake],
    outlets: Mapping[tuple[str, str], Outlet],
) -> tuple[dict[str, SceneTopics], dict[tuple[str, str], SceneRoute]]:
    """By camera, and by camera and model. `stack` closes them."""
    robot, cameras, routes = RobotTopics(node), {}, {}
    stack.callback(robot.close)
    fault = pipeline.scheduler.fail
    # Detectors come first, since the first is the default `object_model`.
    lanes = sorted(pipeline.lanes.values(), key=lambda lane: bool(lane.model.masks))
    for intake in (intake for intake in intakes if intake.config.name in scenes):
        camera, feed = intake.config.name, intake.feed
        settings, image_topic = scenes[camera], "" if intake.config.source else intake.name
        own = {
            lane.config.name: (lane, route)
            for lane in lanes
            for route in lane.routes
            if route.camera.name == camera
        }
        info = settings.camera_info_topic or camera_info_topic(node, camera, image_topic)
        inputs = info, settings.depth_topic
        cameras[camera] = topics = SceneTopics(
            node, camera, settings.scene, [*own], robot, fault, settings.tracking, *inputs
        )
        if is_remapped(node, depth := topic_name(camera, "depth")) and not settings.scene.depth:
            log.warning("The topic `%s` is remapped, but not read. Set `depth` to true.", depth)
        stack.callback(topics.close)
        feed.scene = partial(_word_of, topics)
        for model, (lane, route) in own.items():
            outlet = outlets[camera, model]
            routes[camera, model] = SceneRoute(lane, route, feed, outlet, topics, settings.reuse)
    return cameras, routes


def _word_of(topics: SceneTopics) -> Problem | Literal[True] | None:
    if (reason := topics.why_blind()) is None:
        return None
    return Problem(Fault.NO_SCENE, reason) if reason else True
