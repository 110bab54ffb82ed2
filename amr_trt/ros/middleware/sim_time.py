"""Simulated time that costs a node nothing until it asks what time it is.

rclpy's own way wakes the executor for each message on /clock, once for each node, and a
simulator sends up to 1,000 a second.
"""

import threading
from typing import Any

from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rosgraph_msgs.msg import Clock

from amr_trt.ros.middleware.inbox import Inbox

_TOPIC = "/clock"
_NEWEST = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)


class SimTimeNode(Node):
    """`get_clock` takes the newest time, in any thread. So call it anew for each reading."""

    def __init__(self, name: str, **options: Any) -> None:
        self.clock_messages = 0  # Those taken, whether or not their time was new.
        self._clock_lock = threading.RLock()  # A jump's callback may ask for the clock.
        self._clock_in: Inbox | None = None
        self._reads_clock = self._wakes_for_clock = False
        super().__init__(name, **options)
        # It drops its subscription, and goes on following `use_sim_time`.
        self._time_source.detach_node()
        self._reads_clock = True
        self.get_clock()

    def get_clock(self) -> Any:
        clock = super().get_clock()
        with self._clock_lock:
            if self._reads_clock and clock.ros_time_is_active:
                self._clock_in = self._clock_in or Inbox(self, Clock, _TOPIC, _NEWEST)
                for message, _ in self._clock_in.take():
                    if message.clock.sec >= 0:  # rclpy has no time before 0, and would raise.
                        self.clock_messages += 1
                        self._time_source.clock_callback(message)
            elif self._clock_in:
                self._clock_in.close()
                self._clock_in = None
        return clock

    def create_timer(self, *arguments: Any, clock: Any = None, **options: Any) -> Any:
        """We have no timer on the node's own clock. One of a host's must hear each message."""
        if clock in (None, self._clock) and not self._wakes_for_clock:
            self._wakes_for_clock = True
            self.create_subscription(Clock, _TOPIC, lambda _: self.get_clock(), _NEWEST)
        if clock is not None:
            options["clock"] = clock
        return super().create_timer(*arguments, **options)

    def destroy_node(self) -> None:
        self._reads_clock = False
        self.get_clock()
        super().destroy_node()
