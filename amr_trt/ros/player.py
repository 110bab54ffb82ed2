"""A recorded camera and its clock on real topics, and the answers of the nodes that listen."""

from contextlib import ExitStack
from time import monotonic, monotonic_ns
from typing import Any

import rclpy
from rclpy.exceptions import InvalidNamespaceException, InvalidTopicNameException
from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy
from rclpy.validate_topic_name import validate_topic_name
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from amr_trt.frames.errors import UserError
from amr_trt.ros.live_cameras import LiveCameras
from amr_trt.ros.peer import Peer
from amr_trt.ros.scene_inputs import SceneInputs
from amr_trt.ros.start import private_context
from amr_trt.ros.subscription import IMAGE_TYPES

_CHECK_S = 0.2


class Player:
    """It uses no executor, whose Python would count as the nodes' latency.

    With no `detections`, it finds where they answer. `missing` and `tell_time` raise `UserError`
    if the nodes have a live camera.
    """

    def __init__(self, namespace: str, image_type: str, images: str, detections: str) -> None:
        with ExitStack() as stack:
            context = private_context(stack)
            try:
                self._node = node = rclpy.create_node(
                    "replay", namespace=namespace, context=context, start_parameter_services=False
                )
                stack.callback(node.destroy_node)
                validate_topic_name(images)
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
            self._image_type = IMAGE_TYPES[image_type]
            self._images: Any = None
            self._cameras = LiveCameras(node, self.images_topic)
            stack.callback(self._cameras.close)
            self._checked_s = 0.0
            self._peer, self._finds_results = Peer(node, self.images_topic), not detections
            self.inputs = SceneInputs(node, self._peer, self.images_topic)
            self.close = stack.pop_all().close

    def missing(self) -> str:
        """Empty once the nodes are there."""
        # Once they subscribe, all their topics exist.
        subscribed = self._images is not None and self._images.get_subscription_count()
        if self._finds_results and (found := self._peer.results()) not in (
            "",
            self.detections_topic,
        ):
            self._node.destroy_subscription(self._answers)
            self._listen(found)
        self._cameras.look_beside(self.detections_topic)
        self._cameras.refuse()
        if not self._node.count_publishers(self.detections_topic):
            return f"Nothing publishes {self.detections_topic}"
        if self._images is None:
            if doubt := self._cameras.doubt():
                return doubt
            self._cameras.refuse()  # For one that was found a moment ago.
            # Only now: the nodes take their publisher's type, and could lose a camera to ours.
            self._images = self._node.create_publisher(self._image_type, self.images_topic, 1)
        if not subscribed:
            return f"Nothing subscribes to {self.images_topic}"
        return ""

    def shares_clock(self) -> bool:
        return bool(self._node.count_publishers("/clock") > 1)

    def send(self, image: bytes) -> None:
        self._images.publish(image)

    def tell_time(self, time_ns: int) -> None:
        """It comes before each frame, so it also notices a camera that starts meanwhile."""
        if monotonic() - self._checked_s > _CHECK_S:
            self._checked_s = monotonic()
            self._cameras.refuse()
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
