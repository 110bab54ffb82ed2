"""What `amr-trt doctor` asks of ROS. It publishes nothing."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from rclpy.exceptions import InvalidTopicNameException
from rclpy.node import Node
from rclpy.utilities import get_rmw_implementation_identifier
from rclpy.validate_topic_name import validate_topic_name

from amr_trt.core.errors import UserError
from amr_trt.sensors.camera.messages import base_topic
from amr_trt.sensors.camera.sensor import CameraSensor

MOST_TOPICS = 8


@dataclass
class Heard:
    topic: str
    frames: int = 0
    first_ns: int = 0
    last_ns: int = 0
    lost: int | None = None  # None if that cannot be told.
    estimated: bool = False
    advice: str = ""  # In case frames were lost.
    message: bytes = b""  # The last.
    type: str = ""  # Of that message.
    fault: BaseException | None = None

    def receive(self, message: bytes, type: str, arrived_ns: int) -> None:
        self.frames, self.first_ns = self.frames + 1, self.first_ns or arrived_ns
        self.message, self.type, self.last_ns = message, type, arrived_ns

    def fail(self, error: BaseException) -> None:
        self.fault = error


def middleware() -> str:
    return str(get_rmw_implementation_identifier())


def through_cv_bridge(bgr: Any) -> Any:
    from cv_bridge import CvBridge

    bridge = CvBridge()
    return bridge.imgmsg_to_cv2(bridge.cv2_to_imgmsg(bgr, "bgr8"))


def hear_cameras(topics: Sequence[str], wait_s: float) -> tuple[list[str], list[Heard]]:
    """The cameras' topics that exist, and what came on `topics`, or else on the first few."""
    from amr_trt.ros.middleware.subscription import ImageSubscription
    from amr_trt.ros.probes.listener import ListeningNode

    with ListeningNode() as listener:
        names = [_resolved(listener.node, topic) for topic in topics]
        listener.wait(wait_s, lambda: names and all(map(listener.node.count_publishers, names)))
        existing = _camera_topics(listener.node)
        all_heard = [Heard(name) for name in dict.fromkeys(names or existing[:MOST_TOPICS])]
        with ExitStack() as stack:
            for heard in all_heard:
                subscription = ImageSubscription(
                    listener.node, heard.topic, heard.receive, lambda: None, heard.fail
                )
                subscription.start()
                stack.callback(_stop, subscription, heard)
            listener.wait(wait_s, lambda: not all_heard)
    return existing, all_heard


def _stop(subscription: Any, heard: Heard) -> None:
    heard.advice = subscription.advice()
    heard.lost, heard.estimated = subscription.losses.count, subscription.losses.estimated
    subscription.stop()


def _resolved(node: Node, topic: str) -> str:
    try:
        validate_topic_name(topic)
        return str(node.resolve_topic_name(topic))
    except (InvalidTopicNameException, RuntimeError, ValueError):
        raise UserError(f"`--topic` {topic!r} is no topic's name. Give one like /image.") from None


def _camera_topics(node: Node) -> list[str]:
    """Not our own pictures, nor a raw topic's compressed twin, which a subscriber would start."""

    topics = {
        topic
        for topic, types in node.get_topic_names_and_types()
        if set(CameraSensor.message_types) & set(types) and node.count_publishers(topic)
    }
    twins = {topic for topic in topics if base_topic(topic) in topics - {topic}}
    return sorted(topic for topic in topics - twins if not topic.endswith(("/overlay", "/mask")))
