"""The zero command that goes with a lock. twist_mux's lock only withholds Nav2's commands."""

from typing import Any

from geometry_msgs.msg import Twist, TwistStamped
from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy
from rclpy.node import Node
from rclpy.qos import QoSProfile
from rclpy.type_support import check_is_valid_msg_type

STOP_TOPIC = "cmd_vel_stop"
_KINDS = {"geometry_msgs/msg/Twist": Twist, "geometry_msgs/msg/TwistStamped": TwistStamped}


class Stop:
    """It takes the type that its reader wants, since robots use either."""

    def __init__(self, node: Node) -> None:
        self._node, self._topic = node, node.resolve_topic_name(STOP_TOPIC)
        self._kind: Any = None
        self._handle: Any = None

    def publish(self, locked: bool) -> None:
        """Call it while unlocked too, so that the reader is connected before it is needed."""
        if self._handle is None or not self._handle.get_subscription_count():
            self._match()
        if locked and self._handle is not None:
            message = self._kind()
            if self._kind is TwistStamped:
                message.header.stamp = self._node.get_clock().now().to_msg()
            self._handle.publish(message)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.destroy_when_not_in_use()
        self._kind = self._handle = None

    def _match(self) -> None:
        readers = self._node.get_subscriptions_info_by_topic(self._topic)
        kind = next(
            (_KINDS[each.topic_type] for each in readers if each.topic_type in _KINDS), None
        )
        if kind not in (None, self._kind):
            self.close()
            check_is_valid_msg_type(kind)
            qos = QoSProfile(depth=1).get_c_qos_profile()
            with self._node.handle:  # The node's own would disturb an executor that is waiting.
                self._kind = kind
                self._handle = _rclpy.Publisher(self._node.handle, kind, STOP_TOPIC, qos)
