"""A camera and its listeners in one thread, to drive nodes in another process and time them.

They use no executor, whose Python would count as the nodes' latency.
"""

import array
import ctypes
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from time import monotonic_ns
from typing import Any

import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from nav_msgs.msg import OccupancyGrid
from numpy.typing import NDArray
from rclpy.node import Node
from rclpy.qos import QoSProfile
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, LaserScan, PointCloud2
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection2DArray, Detection3DArray

from amr_trt.core.cdr import STAMP_BYTES, pack_stamp, unpack_header
from amr_trt.ros.middleware.inbox import Inbox, Waiter
from amr_trt.ros.middleware.start import creating_nodes, private_context
from amr_trt.ros.names import topic_name
from amr_trt.ros.probes.typed import serialized
from amr_trt.ros.scene.messages import stamped, transform_message
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.records import Transform

OUTPUTS = {"obstacles": PointCloud2, "detections_3d": Detection3DArray}
FLOOR_OUTPUTS = {"floor_scan": LaserScan, "floor_grid": OccupancyGrid}
HOP_OUTPUTS = {"detections": Detection2DArray}
_STILL = Transform(SceneConfig.odom_frame, SceneConfig.base_frame, (0.0,) * 3, (0.0, 0.0, 0.0, 1.0))


class CameraProbe(ExitStack):
    """Frames go out with the present time as their stamp, and detections come back."""

    def __init__(self, namespace: str, cameras: Sequence[str], compressed: bool = False) -> None:
        super().__init__()
        node = _private_node(self, namespace)
        kind = CompressedImage if compressed else Image
        self._publishers = [node.create_publisher(kind, topic_name(c, "image"), 1) for c in cameras]
        topics = [topic_name(camera, "detections") for camera in cameras]
        self._inboxes = [_inbox(self, node, Detection2DArray, topic) for topic in topics]
        self._statuses = _inbox(self, node, DiagnosticArray, "diagnostics", depth=12)
        self._waiter = self.enter_context(closing(Waiter(node, len(cameras))))
        self._stamp_ns = 0

    def send(self, camera: int, message: bytes) -> int:
        """Gives its stamp, which no other frame has."""
        self._stamp_ns = max(time.time_ns(), self._stamp_ns + 1)
        _stamp_in_place(message, self._stamp_ns)
        self._publishers[camera].publish(message)
        return self._stamp_ns

    def receive(self, timeout_ns: int) -> list[tuple[int, int, bytes]]:
        """Each reply's stamp, time of arrival and bytes. It returns as soon as there is one."""
        self._waiter.wait(self._inboxes, timeout_ns)
        replies = []
        for inbox in self._inboxes:
            if taken := inbox.take_bytes():
                arrived_ns = monotonic_ns()
                stamp_ns, _ = unpack_header(taken.message)
                replies.append((stamp_ns, arrived_ns, taken.message))
        return replies

    def diagnostics(self) -> dict[str, str]:
        """The newest value of each key that the nodes have reported since the last call."""
        statuses = (status for message, _ in self._statuses.take() for status in message.status)
        return {pair.key: pair.value for status in statuses for pair in status.values}


class SceneProbe(ExitStack):
    """A robot's camera, depth and odometry, and when each of `outputs` came.

    TF and diagnostics are under the namespace, so the nodes must have theirs remapped.
    """

    def __init__(
        self, namespace: str, outputs: dict[str, Any], depth_mm: NDArray[Any], focal_px: float
    ) -> None:
        super().__init__()
        node, (height, width) = _private_node(self, namespace), depth_mm.shape
        self._image, self._depth = (node.create_publisher(Image, t, 1) for t in ("image", "depth"))
        self._info = node.create_publisher(CameraInfo, "camera_info", 1)
        self._tf = node.create_publisher(TFMessage, "tf", 100)
        self._inboxes = {topic: _inbox(self, node, kind, topic) for topic, kind in outputs.items()}
        self._statuses = _inbox(self, node, DiagnosticArray, "diagnostics", depth=12)
        self._waiter = self.enter_context(closing(Waiter(node, len(outputs))))
        depth = Image(width=width, height=height, step=2 * width, encoding="16UC1")
        depth.data = array.array("B", depth_mm.astype("<u2").tobytes())
        self._depth_bytes = serialized(stamped(depth, 0, "camera"))
        k = [focal_px, 0.0, width / 2, 0.0, focal_px, height / 2, 0.0, 0.0, 1.0]
        info = CameraInfo(width=width, height=height, k=k, distortion_model="plumb_bob")
        self._info_bytes = serialized(stamped(info, 0, "camera"))

    def send(self, image: bytes) -> int:
        """The image goes first, and the rest as it travels. Gives their stamp."""
        stamp_ns = time.time_ns()
        for publisher, message in (
            (self._image, image),
            (self._depth, self._depth_bytes),
            (self._info, self._info_bytes),
        ):
            _stamp_in_place(message, stamp_ns)
            if publisher is self._image or publisher.get_subscription_count():
                publisher.publish(message)
        if self._tf.get_subscription_count():
            self._tf.publish(TFMessage(transforms=[transform_message(_STILL, stamp_ns)]))
        return stamp_ns

    def announce_depth(self) -> None:
        """After a pause the nodes take depth for gone, and a quick result would not wait for it."""
        _stamp_in_place(self._depth_bytes, time.time_ns())
        self._depth.publish(self._depth_bytes)
        time.sleep(0.03)

    def receive(self, timeout_ns: int) -> Iterator[tuple[str, int, int]]:
        """Each reply's topic, stamp and time of arrival. It ends as soon as there is one."""
        self._waiter.wait([*self._inboxes.values()], timeout_ns)
        for topic, inbox in self._inboxes.items():
            if taken := inbox.take_bytes():
                arrived_ns = monotonic_ns()
                yield topic, unpack_header(taken.message)[0], arrived_ns

    def complaints(self) -> str:
        """What the nodes have lately said is wrong."""
        said = {each.name: each for message, _ in self._statuses.take() for each in message.status}
        bad = (status.message for status in said.values() if status.level != DiagnosticStatus.OK)
        return " ".join(dict.fromkeys(bad))


def _private_node(stack: ExitStack, namespace: str) -> Node:
    with creating_nodes():
        node = rclpy.create_node("probe", namespace=namespace, context=private_context(stack))
    stack.callback(node.destroy_node)
    return node


def _stamp_in_place(message: bytes, stamp_ns: int) -> None:
    """rclpy takes only `bytes`, and a new one costs milliseconds."""
    address = ctypes.cast(ctypes.c_char_p(message), ctypes.c_void_p).value or 0
    stamp = pack_stamp(stamp_ns)
    ctypes.memmove(address + STAMP_BYTES.start, stamp, len(stamp))


def _inbox(stack: ExitStack, node: Node, kind: Any, topic: str, depth: int = 16) -> Inbox:
    return stack.enter_context(closing(Inbox(node, kind, topic, QoSProfile(depth=depth))))
