"""The zero command that goes with a lock. twist_mux's lock only withholds Nav2's commands."""

from geometry_msgs.msg import Twist, TwistStamped
from rclpy.node import Node
from rclpy.qos import QoSProfile

from amr_trt.ros.middleware.unspun import UnspunPublisher

STOP_TOPIC = "cmd_vel_stop"
_KINDS = {"geometry_msgs/msg/Twist": Twist, "geometry_msgs/msg/TwistStamped": TwistStamped}


class Stop:
    """It takes the type that its reader wants, since robots use either."""

    def __init__(self, node: Node) -> None:
        self._node, self._topic = node, node.resolve_topic_name(STOP_TOPIC)
        self._publisher: UnspunPublisher | None = None

    def publish(self, locked: bool) -> None:
        """Call it while unlocked too, so that the reader is connected before it is needed."""
        if self._publisher is None or not self._publisher.readers:
            self._match()
        if locked and self._publisher:
            message = self._publisher.kind()
            if isinstance(message, TwistStamped):
                message.header.stamp = self._node.get_clock().now().to_msg()
            self._publisher.publish(message)

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()
        self._publisher = None

    def _match(self) -> None:
        readers = self._node.get_subscriptions_info_by_topic(self._topic)
        kind = next(
            (_KINDS[each.topic_type] for each in readers if each.topic_type in _KINDS), None
        )
        if kind and not (self._publisher and self._publisher.kind is kind):
            self.close()
            self._publisher = UnspunPublisher(self._node, kind, STOP_TOPIC, QoSProfile(depth=1))
