"""Subscriptions that their owner empties when it likes, with no executor.

The node does not know of them, so an executor that spins it neither takes their messages nor is
disturbed when they come and go.
"""

from collections.abc import Sequence
from time import time_ns
from typing import Any, NamedTuple

from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy
from rclpy.node import Node
from rclpy.qos import QoSProfile
from rclpy.type_support import check_is_valid_msg_type


class Serialized(NamedTuple):
    message: bytes
    sequence: int | None  # The publisher's count. Humble's rclpy gives none.


class Inbox:
    """For one thread."""

    def __init__(self, node: Node, kind: Any, topic: str, qos: QoSProfile) -> None:
        self._kind, self._depth = kind, qos.depth
        self.topic: str = node.resolve_topic_name(topic)
        check_is_valid_msg_type(kind)  # It also loads the type's support library.
        with node.handle:
            self.handle: Any = _rclpy.Subscription(
                node.handle, kind, topic, qos.get_c_qos_profile()
            )

    def take(self) -> list[tuple[Any, int]]:
        """Each message that waits, oldest first, and when it was sent by its host's clock."""
        messages = []
        for _ in range(self._depth):
            if not (taken := self.handle.take_message(self._kind, False)):
                break
            messages.append((taken[0], taken[1].get("source_timestamp") or time_ns()))
        return messages

    def take_bytes(self) -> Serialized | None:
        """The oldest message that waits, as its CDR."""
        if taken := self.handle.take_message(self._kind, True):
            return Serialized(taken[0], taken[1].get("publication_sequence_number"))
        return None

    def close(self) -> None:
        self.handle.destroy_when_not_in_use()


class Waiter:
    """Sleeps, without the GIL, until one of at most `count` inboxes has a message."""

    def __init__(self, node: Node, count: int = 1) -> None:
        self._wait_set = _rclpy.WaitSet(count, 0, 0, 0, 0, 0, node.context.handle)

    def wait(self, inboxes: Sequence[Inbox], timeout_ns: int) -> None:
        self._wait_set.clear_entities()
        for inbox in inboxes:
            self._wait_set.add_subscription(inbox.handle)
        self._wait_set.wait(max(timeout_ns, 0))  # To rcl, less than 0 means for ever.

    def close(self) -> None:
        self._wait_set.destroy_when_not_in_use()
