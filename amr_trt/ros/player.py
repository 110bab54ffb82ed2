"""A recorded camera and its clock on real topics, and the answers of the nodes that listen."""

from contextlib import ExitStack
from time import monotonic_ns
from typing import Any

import rclpy
from rclpy.exceptions import InvalidNamespaceException, InvalidTopicNameException
from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from amr_trt.frames.errors import UserError
from amr_trt.ros.peer import Peer
from amr_trt.ros.scene_inputs import SceneInputs
from amr_trt.ros.start import private_context
from amr_trt.ros.subscription import IMAGE_TYPES


class Player:
    """It uses no executor, whose Python would count as the nodes' latency.

    With no `detections`, it finds where they answer.
    """

    def __init__(self, namespace: str, image_type: str, images: str, detections: str) -> None:
        with ExitStack() as stack:
            context = private_context(stack)
            try:
                self._node = node = rclpy.create_node(
                    "replay", namespace=namespace, context=context, start_parameter_services=False
                )
                stack.callback(node.destroy_node)
                self._images = node.create_publisher(IMAGE_TYPES[image_type], images, 1)
                self._answers: Any = None
                self._listen(detections or "detections")
            except (InvalidNamespaceException, InvalidTopicNameException) as error:
                raise UserError(
                    f"{' '.join(str(error).split()).strip(' ^')}. Correct it."
                ) from None
            self._clock = node.create_publisher(Clock, "/clock", 1)
            self._wait_set = _rclpy.WaitSet(1, 0, 0, 0, 0, 0, context.handle)
            stack.callback(self._wait_set.destroy_when_not_in_use)
            self.images_topic: str = node.resolve_topic_name(images)
            self._peer, self._finds_results = Peer(node, self.images_topic), not detections
            self.inputs = SceneInputs(node, self._peer, self.images_topic)
            self.close = stack.pop_all().close

    def missing(self) -> str:
        """Empty once the nodes are there."""
        subscribed = self._images.get_subscription_count()  # By then, all their topics exist.
        if self._finds_results and (found := self._peer.results()) not in (
            "",
            self.detections_topic,
        ):
            self._node.destroy_subscription(self._answers)
            self._listen(found)
        if not self._node.count_publishers(self.detections_topic):
            return f"Nothing publishes {self.detections_topic}"
        if not subscribed:
            return f"Nothing subscribes to {self.images_topic}"
        return ""

    def rivals(self) -> list[str]:
        """Our topics that another node publishes too."""
        topics = (self.images_topic, "/clock")
        return [topic for topic in topics if self._node.count_publishers(topic) > 1]

    def send(self, image: bytes) -> None:
        self._images.publish(image)

    def tell_time(self, time_ns: int) -> None:
        message = Clock()
        message.clock.sec, message.clock.nanosec = divmod(time_ns, 10**9)
        self._clock.publish(message)

    def receive(self, timeout_ns: int) -> tuple[bytes, int] | None:
        """An answer and when it came, as soon as there is one."""
        self._wait_set.clear_entities()
        self._wait_set.add_subscription(self._answers.handle)
        self._wait_set.wait(max(timeout_ns, 0))
        taken = self._answers.handle.take_message(self._answers.msg_type, True)
        return (taken[0], monotonic_ns()) if taken else None

    def _listen(self, topic: str) -> None:
        kind = Image if topic.rpartition("/")[2] == "mask" else Detection2DArray
        self._answers = self._node.create_subscription(kind, topic, lambda _: None, 64, raw=True)
        self.detections_topic: str = self._node.resolve_topic_name(topic)
