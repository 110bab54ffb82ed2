"""One camera's topics around the perceiver: CameraInfo and depth in, and its scene out."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy, qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo

from amr_trt.core.errors import FrameError, causes
from amr_trt.core.health import Fault, Problem
from amr_trt.core.image import Bytes
from amr_trt.core.observers import Observers
from amr_trt.ros.logs import Problems
from amr_trt.ros.middleware.pump import Pump
from amr_trt.ros.middleware.subscription import SensorSubscription
from amr_trt.ros.names import topic_name
from amr_trt.ros.scene.publishers import Publishers
from amr_trt.ros.scene.robot import RobotTopics
from amr_trt.scene.depth import Depth
from amr_trt.scene.events import Calibration, DepthImage, Output, Outputs
from amr_trt.scene.messages import camera_info
from amr_trt.sensors.camera.messages import COMPRESSED_IMAGE, IMAGE, unpack_depth
from amr_trt.sensors.camera.sensor import CameraSensor

_RETRY_S = 0.5


class SceneTopics:
    """The node must be spun."""

    def __init__(
        self,
        node: Node,
        camera: str,
        robot: RobotTopics,
        info_topic: str = "",
        depth_topic: str = "",
        numeric: bool = False,
    ) -> None:
        self._camera, self.robot = camera, robot
        scene = robot.perceiver.scene(camera)
        self.config = config = scene.config
        self.camera = scene.camera
        self.problems = Problems(node)
        self.inputs: dict[str, str] = {}  # The topics that it reads, resolved.
        self.heard_info: Observers[[CameraInfo]] = Observers()
        # With the message's type.
        self.heard_depth: Observers[[bytes | memoryview, str]] = Observers()
        self._info: InfoSubscription | None = None
        self._depth: SensorSubscription | None = None
        self._refusal: Problem | None = None
        self._posted_info: object = None
        self._stack = ExitStack()
        self.publishers = Publishers(node, camera, config, numeric, [*scene.detectors][1:])
        self._stack.callback(self.publishers.close)
        self._stack.callback(robot.perceiver.measured.subscribe(self._publish))
        self._stack.callback(robot.perceiver.outputs.subscribe(self._publish_objects))

        measures = config.free_space or config.places_objects
        follows = bool(config.odom_frame) and (config.track or config.detections_3d)
        if (measures or follows) and not config.calibration:
            topic = info_topic or topic_name(camera, "camera_info")
            self._info = info = InfoSubscription(node, topic, self._receive_info, robot.fault)
            self._stack.callback(info.close)
            self.inputs["camera_info"] = info.topic
        if follows or config.remembers or (measures and not config.camera_xyz_m):
            robot.read_tf()
        elif measures:  # To tell whether two frames are one.
            robot.read_static_tf()
        if config.free_space or (config.obstacles and config.camera_xyz_m):
            robot.offer_frames()
        if config.speed_limit:
            robot.add_limit(camera)
        if config.obstacles:
            robot.serve_memory()
        if config.depth and config.places_objects:
            topic = depth_topic or topic_name(camera, "depth")
            receive = self._receive_depth
            self._depth = SensorSubscription(
                node, topic, receive, lambda: None, robot.fault, self, sensor=CameraSensor
            )
            self.inputs["depth"] = self._depth.topic

    @property
    def speed_percent(self) -> float:
        return self.robot.perceiver.speed_percent(self._camera)

    def sight(self) -> Problem | Literal[True] | None:
        """The perceiver's word, with the topics' names in it."""
        sight = self._refusal or self.robot.perceiver.sight(self._camera)
        return Problem(sight.fault, self._worded([sight])) if isinstance(sight, Problem) else sight

    def start(self) -> None:
        if self._info:
            self._info.start()
        if self._depth:
            self._depth.start()

    def stop(self) -> None:
        if self._depth:
            self._depth.stop()

    def close(self) -> None:
        self.stop()
        self._info = self._depth = None  # They call this object, and would keep it alive.
        self._stack.close()

    def room(self, size: int) -> Bytes:
        """For raw depth, which is kept for a while. Only its samples go on to pinned memory."""
        return np.empty(size, np.uint8)

    def landed(self, message: memoryview, arrived_ns: int) -> None:
        self._receive_depth(message.toreadonly(), IMAGE, arrived_ns)

    def _receive_info(self, message: CameraInfo) -> None:
        if (info := camera_info(message)) != self._posted_info:  # It comes with every frame.
            self._posted_info = info
            self.robot.worker.post(self._camera, Calibration(self._camera, info))
        self.heard_info.notify(message)

    def _receive_depth(self, message: bytes | memoryview, type: str, arrived_ns: int) -> None:
        depth: Depth | str
        try:
            depth = Depth(*unpack_depth(message, type == COMPRESSED_IMAGE))
        except FrameError as error:
            depth = f"Dropped depth: {error}"
        self.robot.worker.post(self._camera, DepthImage(self._camera, depth))
        self.heard_depth.notify(message, type)

    def _publish(self, outputs: Outputs) -> None:
        if outputs.camera != self._camera:
            return
        if outputs.speed_percent is not None:
            self.robot.hurry_limit(outputs.speed_percent)
        try:
            if outputs.level:
                paired = self.camera.info and self.camera.info.has_baseline
                posed = self._camera if self.config.camera_xyz_m or paired else ""
                self.robot.broadcast(outputs.level, outputs.stamp_ns, posed)
        except FrameError as error:
            self._refusal = Problem(Fault.NO_SCENE, str(error))
            self.problems.add(self._worded([self._refusal]))
            return
        self._refusal = None
        self.publishers.publish(outputs)
        if outputs.problems:
            self.problems.add(self._worded(outputs.problems))

    def _publish_objects(self, outputs: Output) -> None:
        if not isinstance(outputs, Outputs) or outputs.camera != self._camera:
            return
        if outputs.objects and not self._refusal:
            self.publishers.publish(replace(outputs, obstacles=None, scan=None, grid=None))

    def _worded(self, problems: Iterable[Problem]) -> str:
        name = self._camera and f"Camera {self._camera}:"
        text = f"{name} {causes(*(problem.reason for problem in problems))}".lstrip()
        for key, topic in self.inputs.items():
            text = text.replace(f"Remap `{key}`", f"Remap `{key}` (now {topic})")
        return f"{text} {self.robot.tf_silence()}".rstrip() if "TF does not join" in text else text


class InfoSubscription:
    """Best effort matches every publisher. But it misses a latched message, and DDS can lose each
    one behind its large image. So until one has come, we also subscribe as the publisher offers.
    """

    def __init__(
        self,
        node: Node,
        name: str,
        receive: Callable[[CameraInfo], None],
        fault: Callable[[BaseException], None],
    ) -> None:
        self._node, self._name = node, name
        self._heard = False
        self._stack, self._matched = ExitStack(), ExitStack()
        self._is_matched = False
        hear = partial(self._hear, receive)
        self._usual = Pump(node, CameraInfo, name, qos_profile_sensor_data, hear, fault)
        self._stack.callback(self._usual.close)
        self._stack.push(self._matched)
        self.topic = self._usual.topic
        steady = Clock(clock_type=ClockType.STEADY_TIME)
        self._timer = node.create_timer(_RETRY_S, partial(self._retry, hear), clock=steady)

    def start(self) -> None:
        """Once every observer listens, since a driver may send only one message."""
        self._usual.start()

    def close(self) -> None:
        if self._timer is not None:
            self._node.destroy_timer(self._timer)
            self._timer = None  # It calls this object, and the two would keep each other alive.
        self._stack.close()

    def _hear(self, receive: Callable[[CameraInfo], None], message: CameraInfo) -> None:
        self._heard = True
        receive(message)

    def _retry(self, hear: Callable[[CameraInfo], None]) -> None:
        if (timer := self._timer) is None:
            return
        if self._heard:
            timer.cancel()
            self._matched.close()
        elif not self._is_matched:
            offers = [p.qos_profile for p in self._node.get_publishers_info_by_topic(self.topic)]
            if {offer.reliability for offer in offers} == {ReliabilityPolicy.RELIABLE}:
                qos = QoSProfile(depth=1)
                if {offer.durability for offer in offers} == {DurabilityPolicy.TRANSIENT_LOCAL}:
                    qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
                matched = self._node.create_subscription(CameraInfo, self._name, hear, qos)
                self._matched.callback(self._node.destroy_subscription, matched)
                self._is_matched = True
