"""The pipeline's side of its watchdog: the orders, and the blind limit once they cease.

It needs no executor, since none spins while the nodes start.
"""

import time
from contextlib import suppress

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node

from amr_trt.core.health import Order
from amr_trt.ros import link
from amr_trt.ros.logs import Problems
from amr_trt.ros.middleware.inbox import Inbox
from amr_trt.ros.middleware.unspun import UnspunPublisher
from amr_trt.ros.stop import Stop

_DISCOVERY_S = 3.0


class Orders:
    """The last order stands when the watchdog dies, which does not make the board any cooler.

    A watchdog that is `expected` is missed even if it never spoke.
    """

    def __init__(self, node: Node, expected: bool) -> None:
        self.order, self._fallback = Order(), link.Fallback()
        self._node, self._expected, self._problems = node, expected, Problems(node)
        self._heard_s: float | None = None
        self._discovered_s = time.monotonic() + _DISCOVERY_S
        self._inbox = Inbox(node, DiagnosticArray, link.RUNG_TOPIC, link.QOS)
        self._limit: _BlindLimit | None = None
        self._stop = Stop(node)
        self._message: DiagnosticArray | None = None

    def poll(self, now_s: float, timeout_s: float) -> str:
        """Why the watchdog is missed, if it is. `now_s` counts from the start."""
        for message, _ in self._inbox.take():
            try:
                both = link.unpack_order(message), link.unpack_fallback(message)
                (self.order, self._fallback), self._heard_s = both, now_s
                self._message = message
            except ValueError as error:
                self._problems.add(
                    f"Ignored a message on {self._inbox.topic}: {error}. Only the watchdog may "
                    "use it."
                )
        if loss := self._loss(now_s, timeout_s):
            self._problems.add(loss)
            self._message = None
            self._stop.publish(locked=True)  # twist_mux locks by itself on that silence.
            if self._limit is None:
                with suppress(ImportError):  # Without nav2_msgs, nothing obeys a limit.
                    self._limit = _BlindLimit(self._node, self._fallback)
            if self._limit:
                self._limit.send()
        else:
            self._hand_back()
        return loss

    def board(self) -> link.BoardNews | None:
        """From any thread. None without a watchdog."""
        if limit := self._limit:
            return link.BoardNews(limit.percent, "no_watchdog")
        return link.unpack_news(message) if (message := self._message) else None

    def is_hot(self) -> bool:
        """A watchdog that started along with us gets the time to speak first."""
        while self._heard_s is None and time.monotonic() < self._discovered_s:
            time.sleep(link.PERIOD_S)
        return self.order.hot

    def close(self) -> None:
        self._hand_back()
        self._inbox.close()

    def _loss(self, now_s: float, timeout_s: float) -> str:
        if self._heard_s is not None and now_s - self._heard_s > timeout_s:
            return (
                f"The watchdog has been silent for {now_s - self._heard_s:.0f} s, so nothing "
                "guards against heat. Its last order stands, and we send its blind speed limit. "
                "Start it again."
            )
        if self._heard_s is None and self._expected and now_s > _DISCOVERY_S + timeout_s:
            return (
                f"No watchdog has spoken on {self._inbox.topic}, so we send the blind speed "
                "limit. Start it and read its log, or set `expect_watchdog` to false."
            )
        return ""

    def _hand_back(self) -> None:
        self._stop.close()
        if self._limit:
            self._limit.close()
            self._limit = None


class _BlindLimit:
    """It exists only while the watchdog is lost, so that the topic has one publisher otherwise."""

    def __init__(self, node: Node, fallback: link.Fallback) -> None:
        from nav2_msgs.msg import SpeedLimit

        self._node, self.percent = node, fallback.percent
        self._sources = [Inbox(node, SpeedLimit, topic, link.QOS) for topic in fallback.sources]
        self._publisher = UnspunPublisher(node, SpeedLimit, fallback.topic, link.LIMIT_QOS)

    def send(self) -> None:
        """A source can lower it, and only the watchdog raises it again."""
        for heard, _ in (each for source in self._sources for each in source.take()):
            if heard.percentage and 0 < heard.speed_limit < self.percent:
                self.percent = heard.speed_limit
        message = self._publisher.kind(percentage=True, speed_limit=self.percent)
        message.header.frame_id = link.FROM_PIPELINE
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)

    def close(self) -> None:
        for source in self._sources:
            source.close()
        self._publisher.close()
