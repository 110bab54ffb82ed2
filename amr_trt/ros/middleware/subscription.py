"""A sensor's topic, read raw on a thread of its own.

An executor would add its Python to every frame, and make cameras wait for each other's decoding.
"""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from time import monotonic, monotonic_ns
from typing import NamedTuple, Protocol

from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy

from amr_trt.core.cdr import CdrReader
from amr_trt.core.errors import FrameError
from amr_trt.core.image import Bytes
from amr_trt.core.sensor import Sensor, is_our_output
from amr_trt.ros.middleware.inbox import Inbox, Waiter
from amr_trt.ros.middleware.loss import LostFrames
from amr_trt.ros.middleware.take import Taker
from amr_trt.ros.middleware.transport import in_use
from amr_trt.ros.names import message_class

_WAIT_NS = 50_000_000
_IDLE_NS = 1_000_000
_REMATCH_S = 1.0
_FAST_DDS = b"\x01\x0f"  # Its endpoints' IDs start so, and the next two bytes name the host.


class Landing(Protocol):
    """Where raw readings are taken to, with no copy on the way."""

    def room(self, size: int) -> Bytes:
        """Memory of at least that size, for the next message."""

    def landed(self, message: memoryview, arrived_ns: int) -> None:
        """The message now lies at the start of that memory."""


class _Offer(NamedTuple):
    """What a topic's publishers send."""

    type: str
    reliable: bool  # All of them.


class SensorSubscription:
    """`receive` gets a message's bytes, its type, and when it arrived.

    With a `landing`, those of the sensor's `direct_type` go there instead.

    It subscribes once there is a publisher, whose type and reliability it takes. Best-effort would
    match every publisher, but loses a large image whenever it loses one of its fragments.
    """

    def __init__(
        self,
        node: Node,
        name: str,
        receive: Callable[[bytes, str, int], None],
        prepare_thread: Callable[[], None],
        fault: Callable[[BaseException], None],
        landing: Landing | None = None,
        *,
        sensor: type[Sensor],
    ) -> None:
        self._landing = (Taker(landing.room), landing.landed) if landing else None
        self._node, self._name, self._sensor = node, name, sensor
        self._classes = {type: message_class(type) for type in sensor.message_types}
        self._receive, self._prepare_thread, self._fault = receive, prepare_thread, fault
        self.topic: str = node.resolve_topic_name(name)
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._offer: _Offer | None = None
        self._inbox: Inbox | None = None
        self.losses = LostFrames()  # On the way to us.
        self._publishers: list[bytes] = []  # Their IDs.

    def start(self) -> None:
        self._stopped.clear()
        self._thread = threading.Thread(target=self._run, name=self.topic, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join()

    def advice(self) -> str:
        """What to do about messages that do not come."""
        offer = self._offer
        advice = in_use().advice(bool(offer and offer.reliable), self._same_host())
        return f"{advice} {self._sensor.less_room}"

    def alternatives(self) -> list[str]:
        """The topics of this kind of sensor that other nodes publish, which may include its own."""
        node = self._node
        us = node.get_namespace(), node.get_name()
        return sorted(
            topic
            for topic, types in node.get_topic_names_and_types()
            if self._classes.keys() & types and (topic == self.topic or not is_our_output(topic))
            if any(
                (end.node_namespace, end.node_name) != us
                for end in node.get_publishers_info_by_topic(topic)
            )
        )

    def _same_host(self) -> bool | None:
        node = self._node
        us = node.get_namespace(), node.get_name()
        ours = {
            bytes(end.endpoint_gid)[:4]
            for end in node.get_subscriptions_info_by_topic(self.topic)
            if (end.node_namespace, end.node_name) == us
        }
        theirs = {publisher[:4] for publisher in self._publishers}
        if ours and theirs and all(host.startswith(_FAST_DDS) for host in ours | theirs):
            return theirs <= ours
        return None

    def _run(self) -> None:
        context = self._node.context
        try:
            self._prepare_thread()
            # Holding both keeps them from being destroyed while we wait.
            with context.handle, self._node.handle, closing(Waiter(self._node)) as waiter:
                try:
                    self._read(waiter)
                finally:
                    self._subscribe(None)
        except Exception as error:
            if context.ok():  # Else the host is shutting ROS down under us.
                self._fault(error)

    def _read(self, waiter: Waiter) -> None:
        match_at_s = 0.0
        while not self._stopped.is_set():
            if monotonic() >= match_at_s:
                self._subscribe(self._offered() or self._offer)
                match_at_s = monotonic() + _REMATCH_S
            taken = False
            if self._offer is None or self._inbox is None:
                self._stopped.wait(_WAIT_NS / 1e9)
            else:
                idle_ns = monotonic_ns()
                waiter.wait((self._inbox,), _WAIT_NS)
                arrived_ns = monotonic_ns()
                was_idle = arrived_ns - idle_ns > _IDLE_NS
                taken = self._take(self._inbox, self._offer.type, arrived_ns, was_idle)
            if not taken:
                match_at_s = 0.0

    def _take(self, inbox: Inbox, type: str, arrived_ns: int, was_idle: bool) -> bool:
        if self._landing and type == self._sensor.direct_type:
            taker, landed = self._landing
            if taken := taker.take(inbox):
                # First, since the memory is no longer ours once it has landed.
                self._count_lost(taken.message, taken.sequence, was_idle)
                landed(taken.message, arrived_ns)
            return bool(taken)
        if copied := inbox.take_bytes():
            self._receive(copied.message, type, arrived_ns)
            self._count_lost(copied.message, copied.sequence, was_idle)
        return bool(copied)

    def _count_lost(
        self, message: bytes | memoryview, sequence: int | None, was_idle: bool
    ) -> None:
        if len(self._publishers) != 1:
            return
        if sequence:
            self.losses.add_numbered(sequence, was_idle)
        else:
            with suppress(FrameError):  # Whoever gets the frame names its damage.
                self.losses.add_stamped(CdrReader(message).header()[0], was_idle)

    def _offered(self) -> _Offer | None:
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        if (ids := sorted(bytes(p.endpoint_gid) for p in publishers)) != self._publishers:
            self._publishers = ids
            self.losses.restart()
        for name in self._classes:
            if offers := {p.qos_profile.reliability for p in publishers if p.topic_type == name}:
                return _Offer(name, offers == {ReliabilityPolicy.RELIABLE})
        return None

    def _subscribe(self, offer: _Offer | None) -> None:
        if offer == self._offer:
            return
        if self._inbox is not None:
            self._inbox.close()
        self._offer, self._inbox = offer, None
        self.losses.restart()
        if offer is not None:
            policy = ReliabilityPolicy.RELIABLE if offer.reliable else ReliabilityPolicy.BEST_EFFORT
            qos = QoSProfile(depth=1, reliability=policy)
            self._inbox = Inbox(self._node, self._classes[offer.type], self._name, qos)
