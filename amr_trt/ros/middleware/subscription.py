"""An image topic, read raw on a thread of its own.

An executor would add its Python to every frame, and make cameras wait for each other's decoding.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, monotonic_ns
from typing import Any, Protocol

from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.type_support import check_is_valid_msg_type

from amr_trt.core.errors import FrameError
from amr_trt.core.image import Bytes
from amr_trt.core.sensor import Sensor
from amr_trt.ros.middleware.loss import LostFrames
from amr_trt.ros.middleware.take import Taker
from amr_trt.ros.middleware.transport import in_use
from amr_trt.ros.names import message_class
from amr_trt.sensors.camera.messages import unpack_header
from amr_trt.sensors.camera.sensor import CameraSensor

_WAIT_NS = 50_000_000
_IDLE_NS = 1_000_000
_REMATCH_S = 1.0
_FAST_DDS = b"\x01\x0f"  # Its endpoints' IDs start so, and the next two bytes name the host.


class Landing(Protocol):
    """Where raw images are taken to, with no copy on the way."""

    def room(self, size: int) -> Bytes:
        """Memory of at least that size, for the next message."""

    def landed(self, message: memoryview, arrived_ns: int) -> None:
        """The message now lies at the start of that memory."""


class ImageSubscription:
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
        sensor: type[Sensor] = CameraSensor,
    ) -> None:
        self._landing = (Taker(landing.room), landing.landed) if landing else None
        self._node, self._name, self._direct_type = node, name, sensor.direct_type
        self._classes = {type: message_class(type) for type in sensor.message_types}
        self._receive, self._prepare_thread, self._fault = receive, prepare_thread, fault
        self.topic: str = node.resolve_topic_name(name)
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._kind: tuple[str, bool] | None = None
        self._handle: Any = None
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
        """What to do about frames that do not come."""
        reliable = bool(self._kind and self._kind[1])
        return in_use().advice(reliable, self._same_host())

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
            with context.handle, self._node.handle:
                wait_set = _rclpy.WaitSet(1, 0, 0, 0, 0, 0, context.handle)
                try:
                    self._read(wait_set)
                finally:
                    wait_set.destroy_when_not_in_use()
                    self._subscribe(None)
        except Exception as error:
            if context.ok():  # Else the host is shutting ROS down under us.
                self._fault(error)

    def _read(self, wait_set: Any) -> None:
        match_at = 0.0
        while not self._stopped.is_set():
            if monotonic() >= match_at:
                self._subscribe(self._offered() or self._kind)
                match_at = monotonic() + _REMATCH_S
            taken = False
            if self._kind is None:
                self._stopped.wait(_WAIT_NS / 1e9)
            else:
                wait_set.clear_entities()
                wait_set.add_subscription(self._handle)
                idle_ns = monotonic_ns()
                wait_set.wait(_WAIT_NS)
                arrived_ns = monotonic_ns()
                taken = self._take(self._kind[0], arrived_ns, arrived_ns - idle_ns > _IDLE_NS)
            if not taken:
                match_at = 0.0

    def _take(self, type: str, arrived_ns: int, was_idle: bool) -> bool:
        if self._landing and type == self._direct_type:
            taker, landed = self._landing
            if taken := taker.take(self._handle):
                # First, since the memory is no longer ours once it has landed.
                self._count_lost(taken.message, taken.sequence, was_idle)
                landed(taken.message, arrived_ns)
            return bool(taken)
        if copied := self._handle.take_message(self._classes[type], True):
            self._receive(copied[0], type, arrived_ns)
            # Humble's rclpy gives no number.
            self._count_lost(copied[0], copied[1].get("publication_sequence_number"), was_idle)
        return bool(copied)

    def _count_lost(self, message: Any, sequence: int | None, was_idle: bool) -> None:
        if len(self._publishers) != 1:
            return
        if sequence:
            self.losses.add_numbered(sequence, was_idle)
        else:
            with suppress(FrameError):  # Whoever gets the frame names its damage.
                self.losses.add_stamped(unpack_header(message)[0], was_idle)

    def _offered(self) -> tuple[str, bool] | None:
        """The publishers' message type, and whether all of them are reliable."""
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        if (ids := sorted(bytes(p.endpoint_gid) for p in publishers)) != self._publishers:
            self._publishers = ids
            self.losses.restart()
        for name in self._classes:
            if offers := {p.qos_profile.reliability for p in publishers if p.topic_type == name}:
                return name, offers == {ReliabilityPolicy.RELIABLE}
        return None

    def _subscribe(self, kind: tuple[str, bool] | None) -> None:
        if kind == self._kind:
            return
        if self._handle is not None:
            self._handle.destroy_when_not_in_use()
        self._kind, self._handle = kind, None
        self.losses.restart()
        if kind is not None:
            message_type, reliable = self._classes[kind[0]], kind[1]
            check_is_valid_msg_type(message_type)
            policy = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
            qos = QoSProfile(depth=1, reliability=policy).get_c_qos_profile()
            self._handle = _rclpy.Subscription(self._node.handle, message_type, self._name, qos)
