"""A subscription that its owner empties when it likes, with no executor."""

from time import time_ns
from typing import Any

from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy
from rclpy.node import Node
from rclpy.qos import QoSProfile
from rclpy.type_support import check_is_valid_msg_type


class Inbox:
    def __init__(self, node: Node, kind: Any, topic: str, qos: QoSProfile) -> None:
        self._kind, self._depth = kind, qos.depth
        self.topic: str = node.resolve_topic_name(topic)
        check_is_valid_msg_type(kind)
        with node.handle:
            self._handle: Any = _rclpy.Subscription(
                node.handle, kind, topic, qos.get_c_qos_profile()
            )

    def take(self) -> list[tuple[Any, int]]:
        """Each message that waits, oldest first, and when it was sent by its host's clock."""
        messages = []
        for _ in range(self._depth):
            if not (taken := self._handle.take_message(self._kind, False)):
                break
            messages.append((taken[0], taken[1].get("source_timestamp") or time_ns()))
        return messages

    def close(self) -> None:
        self._handle.destroy_when_not_in_use()
