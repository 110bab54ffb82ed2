"""A busy topic of small messages, read on a thread of its own.

For each message, rclpy's executor goes through every service and timer of the three nodes, and
holds the GIL meanwhile. That costs several times as much as the message does.
"""

import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any

from rclpy.node import Node
from rclpy.qos import QoSProfile

from amr_trt.ros.middleware.inbox import Inbox, Waiter

_WAIT_NS = 50_000_000


class Pump:
    """Messages wait, as far as `qos` keeps them, until `start`. `fault` is told of an exception."""

    def __init__(
        self,
        node: Node,
        kind: Any,
        topic: str,
        qos: QoSProfile,
        receive: Callable[[Any], None],
        fault: Callable[[BaseException], None],
    ) -> None:
        self._node, self._inbox = node, Inbox(node, kind, topic, qos)
        self.topic = self._inbox.topic
        self._closed = threading.Event()
        self._thread: threading.Thread | None = threading.Thread(
            target=self._run, args=(receive, fault), name=self.topic, daemon=True
        )

    def start(self) -> None:
        """It may be called again."""
        if self._thread and self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        """Nothing is received once this has returned."""
        self._closed.set()
        thread, self._thread = self._thread, None  # One that never ran would keep `receive` alive.
        if thread and thread.is_alive():
            thread.join()
        self._inbox.close()

    def _run(self, receive: Callable[[Any], None], fault: Callable[[BaseException], None]) -> None:
        context = self._node.context
        try:
            # Holding both keeps them from being destroyed while we wait.
            with context.handle, self._node.handle, closing(Waiter(self._node)) as waiter:
                while not self._closed.is_set():
                    waiter.wait((self._inbox,), _WAIT_NS)
                    for message, _ in self._inbox.take():
                        receive(message)
        except Exception as error:
            if context.ok():  # Else the host is shutting ROS down under us.
                fault(error)
