"""One lidar's topics around the perceiver: sweeps in, and filtered points and obstacles out."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Literal

import numpy as np
from rclpy.node import Node
from sensor_msgs.msg import PointCloud2

from amr_trt.core.errors import FrameError
from amr_trt.core.health import Problem
from amr_trt.core.image import Bytes
from amr_trt.core.observers import Observers
from amr_trt.pipeline.health.feed import Tally
from amr_trt.ros.logs import Problems
from amr_trt.ros.middleware.subscription import SensorSubscription
from amr_trt.ros.names import topic_name
from amr_trt.ros.scene.publishers import Publishers
from amr_trt.ros.scene.robot import RobotTopics
from amr_trt.scene.events import LidarOutputs, LidarReading, Output, Outputs
from amr_trt.scene.lidars import LidarSetup
from amr_trt.sensors.lidar.sensor import LidarSensor


class LidarTopics:
    """Its own thread takes each message, which then belongs to its sweep."""

    def __init__(self, node: Node, setup: LidarSetup, robot: RobotTopics) -> None:
        self._robot, self.config = robot, setup.lidar
        self.completed, self.problems = 0, Problems(node)
        self.heard: Observers[[bytes | memoryview, str]] = Observers()  # With the message's type.
        self._stack, prefix = ExitStack(), topic_name(self.config.name, "lidar")
        marks_only = replace(setup.scene, detections_3d=False, floor_model="")
        self.publishers = Publishers(node, prefix, marks_only)
        self._stack.callback(self.publishers.close)
        self._points = node.create_publisher(PointCloud2, f"{prefix}/filtered", 1)
        self._stack.callback(node.destroy_publisher, self._points)
        self._stack.callback(robot.perceiver.outputs.subscribe(self._publish))
        robot.read_tf()
        if setup.scene.obstacles:
            robot.serve_memory()
        topic = self.config.topic or prefix
        self._sweeps: SensorSubscription | None = SensorSubscription(
            node, topic, self._receive, lambda: None, robot.fault, self, sensor=LidarSensor
        )
        self.tally = Tally(self._sweeps.topic, LidarSensor.inspector)

    def sight(self) -> Problem | Literal[True] | None:
        sight = self._robot.perceiver.lidar_sight(self.config.name)
        return self._worded(sight) if isinstance(sight, Problem) else sight

    def other_topics(self) -> str:
        """What to say when it is silent."""
        assert self._sweeps
        others = self._sweeps.alternatives()
        if self.tally.name in others:
            return (
                f"Check the lidar. If it does send sweeps, they are lost. {self._sweeps.advice()}"
            )
        if not others:
            return "No lidar's topic exists. Start its driver, and check ROS_DOMAIN_ID."
        return f"Set `lidar_topic` to one of these: {', '.join(others)}."

    def start(self) -> None:
        if self._sweeps:
            self._sweeps.start()

    def stop(self) -> None:
        if self._sweeps:
            self._sweeps.stop()

    def close(self) -> None:
        self.stop()
        self._sweeps = None  # It calls this object, and would keep it alive.
        self._stack.close()

    def room(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def landed(self, message: memoryview, arrived_ns: int) -> None:
        self._receive(message.toreadonly(), LidarSensor.direct_type, arrived_ns)

    def _receive(self, message: bytes | memoryview, type: str, arrived_ns: int) -> None:
        tally, name = self.tally, self.config.name
        tally.received += 1
        try:
            frame = LidarSensor.read(message, type, tally.name, arrived_ns)
        except FrameError as error:
            tally.drop(f"Dropped a sweep from {tally.name}: {error}")
            self.problems.add(tally.complaint)
        else:
            age_s = (self._robot.now_ns() - frame.stamp_ns) / 1e9
            self._robot.worker.post(name, LidarReading(name, frame, age_s))
            tally.note_stamp(frame)
            tally.keep(frame)
        self.heard.notify(message, type)

    def _publish(self, outputs: Output) -> None:
        if not isinstance(outputs, LidarOutputs) or outputs.lidar != self.config.name:
            return
        if outputs.blindness:
            self.problems.add(self._worded(outputs.blindness).reason)
        if outputs.sweep:
            self.completed += 1
            self.publishers.publish(Outputs(outputs.stamp_ns, obstacles=outputs.obstacles))
            if self._points.get_subscription_count():
                self._points.publish(outputs.sweep.pack())

    def _worded(self, problem: Problem) -> Problem:
        silence = self._robot.tf_silence() * ("TF does not join" in problem.reason)
        return Problem(problem.fault, f"{self.tally.name}: {problem.reason} {silence}".rstrip())
