"""Where one camera's results from one model are published."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import Image

from amr_trt.core.results import MAX_CANDIDATES, MAX_DETECTIONS, Result
from amr_trt.core.task import ResultTopic, Task
from amr_trt.ros.logs import Problems
from amr_trt.ros.names import message_class, topic_name

_LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class Outlet:
    def __init__(self, node: Node, camera: str, model: str, task: Task) -> None:
        def advertise(topic: ResultTopic, qos: QoSProfile | int) -> Any:
            name = topic_name(prefix, topic.name)
            self._publishers.append(node.create_publisher(message_class(topic.type), name, qos))
            return self._publishers[-1]

        self._node, self._task, prefix = node, task, topic_name(camera, model)
        self._publishers: list[Any] = []
        # Reliable suits every subscriber, and at depth 1 a stalled one holds nothing back.
        self._results = [(topic, advertise(topic, 1)) for topic in task.topics]
        for topic, message in task.latched(node.get_clock().now().nanoseconds).items():
            advertise(topic, _LATCHED).publish(message)
        self._overlay = node.create_publisher(Image, topic_name(prefix, "overlay"), 1)
        self.topic: str = self._publishers[0].topic_name
        self.problems = Problems(node)
        self.tap: Callable[[str, bytes], None] | None = None  # Gets each topic's, once it is out.
        self._painter = ThreadPoolExecutor(1, "overlay")
        self._painting: Future[None] | None = None

    def publish(self, result: Result, ids: Sequence[int] = ()) -> None:
        for topic, publisher in self._results:
            if not topic.costly or self.tap or publisher.get_subscription_count():
                publisher.publish(message := self._task.pack(topic, result, ids))
                if self.tap:
                    self.tap(publisher.topic_name, message)
        if result.detections.truncated:
            self.problems.add(
                f"{self.topic} has only the best of over {MAX_CANDIDATES} candidates or "
                f"{MAX_DETECTIONS} detections. Raise `score`."
            )
        if self._paints and (kept := self.kept(result)).frame.payload.data.size:
            self._painting = self._painter.submit(self._paint, kept, ids)

    def kept(self, result: Result) -> Result:
        """One that outlasts its frame's buffer. It has pixels only if the overlay wants them."""
        frame = result.frame
        if self._paints:
            return replace(result, frame=frame.kept())
        hollow = frame.payload.stored_in(np.empty(0, np.uint8))
        return replace(result, frame=replace(frame, payload=hollow))

    @property
    def _paints(self) -> bool:
        idle = not self._painting or self._painting.done()
        return bool(self._overlay.get_subscription_count()) and idle

    def close(self) -> None:
        self._painter.shutdown()
        for publisher in (*self._publishers, self._overlay):
            self._node.destroy_publisher(publisher)

    def _paint(self, result: Result, ids: Sequence[int]) -> None:
        try:
            from cv_bridge import CvBridge

            picture = self._task.draw(result.frame.payload.to_bgr(), result, ids)
            message = CvBridge().cv2_to_imgmsg(picture, "bgr8")
            stamp = message.header.stamp
            stamp.sec, stamp.nanosec = divmod(result.frame.stamp_ns, 10**9)
            message.header.frame_id = result.frame.frame_id
            self._overlay.publish(message)
        except Exception as error:  # A debugging aid must not stop the detections.
            self.problems.add(f"Cannot draw the overlay: {error!r}. Check that cv_bridge works.")
