"""One camera's topics around the perceiver: CameraInfo and depth in, and its scene out."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Literal

from rclpy.node import Node

from amr_trt.frames.errors import FrameError
from amr_trt.frames.health import Fault, Problem
from amr_trt.ros.logs import Problems
from amr_trt.ros.names import topic_name
from amr_trt.ros.scene.info import InfoSubscription
from amr_trt.ros.scene.publishers import Publishers
from amr_trt.ros.scene.robot import RobotTopics
from amr_trt.ros.subscription import ImageSubscription
from amr_trt.scene.depth import Depth
from amr_trt.scene.events import Calibration, DepthImage, Output
from amr_trt.scene.messages import camera_info
from amr_trt.scene.records import Outputs
from amr_trt.sources.unpack import unpack_depth


class SceneTopics:
    """The node must be spun."""

    def __init__(
        self,
        node: Node,
        camera: str,
        robot: RobotTopics,
        info_topic: str = "",
        depth_topic: str = "",
    ) -> None:
        self._camera, self.robot = camera, robot
        self.config = config = robot.perceiver.scene(camera).config
        self.problems = Problems(node)
        self.inputs: dict[str, str] = {}  # The topics that it reads, resolved.
        self.depth_tap: Callable[[bytes, bool], None] | None = None
        self._depth: ImageSubscription | None = None
        self._refusal: Problem | None = None
        self._stack = ExitStack()
        self.publishers = Publishers(node, camera, config)
        self._stack.callback(self.publishers.close)
        robot.perceiver.subscribe(self._publish)

        measures = config.free_space or config.places_objects
        follows = bool(config.odom_frame) and (config.track or config.detections_3d)
        if (measures or follows) and not config.calibration:
            info = InfoSubscription(
                node,
                info_topic or topic_name(camera, "camera_info"),
                lambda message: robot.worker.post(
                    camera, Calibration(camera, camera_info(message))
                ),
            )
            self._stack.callback(info.close)
            self.inputs["camera_info"] = info.topic
        if follows or config.remembers or (measures and not config.camera_xyz_m):
            robot.read_tf()
        if config.free_space or (config.obstacles and config.camera_xyz_m):
            robot.offer_frames()
        if config.speed_limit:
            robot.add_limit(camera)
        if config.obstacles:
            robot.serve_memory()
        if config.depth and config.places_objects:
            topic = depth_topic or topic_name(camera, "depth")
            self._depth = ImageSubscription(node, topic, self._receive, lambda: None, robot.fault)
            self.inputs["depth"] = self._depth.topic

    @property
    def speed_percent(self) -> float:
        return self.robot.perceiver.speed_percent(self._camera)

    def sight(self) -> Problem | Literal[True] | None:
        """The perceiver's word, with the topics' names in it."""
        sight = self._refusal or self.robot.perceiver.sight(self._camera)
        return Problem(sight.fault, self._worded([sight])) if isinstance(sight, Problem) else sight

    def start(self) -> None:
        if self._depth:
            self._depth.start()

    def stop(self) -> None:
        if self._depth:
            self._depth.stop()

    def close(self) -> None:
        self.stop()
        self._stack.close()

    def _receive(self, message: bytes, compressed: bool, arrived_ns: int) -> None:
        depth: Depth | str
        try:
            depth = Depth(*unpack_depth(message, compressed))
        except FrameError as error:
            depth = f"Dropped depth: {error}"
        self.robot.worker.post(self._camera, DepthImage(self._camera, depth))
        if self.depth_tap:
            self.depth_tap(message, compressed)

    def _publish(self, outputs: Output) -> None:
        if not isinstance(outputs, Outputs) or outputs.camera != self._camera:
            return
        if outputs.speed_percent is not None:
            self.robot.hurry_limit(outputs.speed_percent)
        try:
            if outputs.level:
                posed = self._camera if self.config.camera_xyz_m else ""
                self.robot.broadcast(outputs.level, outputs.stamp_ns, posed)
        except FrameError as error:
            self._refusal = Problem(Fault.NO_SCENE, str(error))
            self.problems.add(self._worded([self._refusal]))
            return
        self._refusal = None
        self.publishers.publish(outputs)
        if outputs.problems:
            self.problems.add(self._worded(outputs.problems))

    def _worded(self, problems: Iterable[Problem]) -> str:
        name = self._camera and f"Camera {self._camera}:"
        text = " ".join(filter(None, [name, *(problem.reason for problem in problems)]))
        for key, topic in self.inputs.items():
            text = text.replace(f"Remap `{key}`", f"Remap `{key}` (now {topic})")
        return f"{text} {self.robot.tf_silence()}".rstrip() if "TF does not join" in text else text
