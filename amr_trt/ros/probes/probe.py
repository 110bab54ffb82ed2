"""A camera and a subscriber in one thread, to drive nodes in another process and time them."""

import array
import ctypes
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from time import monotonic_ns
from typing import Any

import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from nav_msgs.msg import OccupancyGrid
from numpy.typing import NDArray
from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy
from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, LaserScan, PointCloud2
from tf2_msgs.msg import TFMessage
from vision_msgs.msg import Detection2DArray, Detection3DArray

from amr_trt.ros.middleware.start import private_context
from amr_trt.ros.names import topic_name
from amr_trt.ros.probes.typed import serialized
from amr_trt.ros.scene.messages import stamped, transform_message
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.records import Transform

_NUMBER = struct.Struct("<i")  # The stamp's seconds, which follow the 4 bytes that open CDR.
OUTPUTS = {
    "obstacles": PointCloud2,
    "floor_scan": LaserScan,
    "floor_grid": OccupancyGrid,
    "detections_3d": Detection3DArray,
}
HOP_OUTPUTS = {"detections": Detection2DArray}
_STAMP = struct.Struct("<iI")  # It follows the 4 bytes that open CDR.
_STILL = Transform(SceneConfig.odom_frame, SceneConfig.base_frame, (0.0,) * 3, (0.0, 0.0, 0.0, 1.0))


def private_node(stack: ExitStack, namespace: str) -> Node:
    node = rclpy.create_node("probe", namespace=namespace, context=private_context(stack))
    stack.callback(node.destroy_node)
    return node


def stamp_in_place(message: bytes, stamp: bytes) -> None:
    """rclpy takes only `bytes`, and a new one costs milliseconds."""
    address = ctypes.cast(ctypes.c_char_p(message), ctypes.c_void_p).value or 0
    ctypes.memmove(address + 4, stamp, len(stamp))


class CameraProbe(ExitStack):
    def __init__(self, namespace: str, cameras: Sequence[str], compressed: bool = False) -> None:
        super().__init__()
        node = private_node(self, namespace)
        kind = CompressedImage if compressed else Image
        self._publishers = [node.create_publisher(kind, topic_name(c, "image"), 1) for c in cameras]
        self._subscriptions = [
            node.create_subscription(Detection2DArray, topic, lambda _: None, 16, raw=True)
            for topic in (topic_name(camera, "detections") for camera in cameras)
        ]
        self._wait_set = _rclpy.WaitSet(len(cameras), 0, 0, 0, 0, 0, node.context.handle)
        self.callback(self._wait_set.destroy_when_not_in_use)

    def send(self, camera: int, message: bytes, number: int) -> None:
        stamp_in_place(message, _NUMBER.pack(number))
        self._publishers[camera].publish(message)

    def receive(self, timeout_ns: int) -> list[tuple[int, int, bytes]]:
        """Each reply's number, time of arrival and bytes. It returns as soon as there is one."""
        self._wait_set.clear_entities()
        for subscription in self._subscriptions:
            self._wait_set.add_subscription(subscription.handle)
        self._wait_set.wait(max(timeout_ns, 0))
        return [
            (_NUMBER.unpack_from(taken[0], 4)[0], monotonic_ns(), taken[0])
            for subscription in self._subscriptions
            if (taken := subscription.handle.take_message(Detection2DArray, True))
        ]


class SceneProbe(ExitStack):
    """TF and diagnostics are under the namespace, so the nodes must have theirs remapped."""

    def __init__(
        self, namespace: str, outputs: dict[str, Any], depth_mm: NDArray[Any], focal_px: float
    ) -> None:
        super().__init__()
        node, (height, width) = private_node(self, namespace), depth_mm.shape
        self._image, self._depth = (node.create_publisher(Image, t, 1) for t in ("image", "depth"))
        self._info = node.create_publisher(CameraInfo, "camera_info", 1)
        self._tf = node.create_publisher(TFMessage, "tf", 100)
        self._subscriptions = {
            topic: node.create_subscription(kind, topic, lambda _: None, 16, raw=True)
            for topic, kind in outputs.items()
        }
        self._statuses = node.create_subscription(
            DiagnosticArray, "diagnostics", lambda _: None, 12
        )
        self._wait_set = _rclpy.WaitSet(len(outputs), 0, 0, 0, 0, 0, node.context.handle)
        self.callback(self._wait_set.destroy_when_not_in_use)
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
            stamp_in_place(message, _STAMP.pack(*divmod(stamp_ns, 10**9)))
            if publisher is self._image or publisher.get_subscription_count():
                publisher.publish(message)
        if self._tf.get_subscription_count():
            self._tf.publish(TFMessage(transforms=[transform_message(_STILL, stamp_ns)]))
        return stamp_ns

    def announce_depth(self) -> None:
        """After a pause the nodes take depth for gone, and a quick result would not wait for it."""
        stamp_in_place(self._depth_bytes, _STAMP.pack(*divmod(time.time_ns(), 10**9)))
        self._depth.publish(self._depth_bytes)
        time.sleep(0.03)

    def receive(self, timeout_ns: int) -> Iterator[tuple[str, int, int]]:
        """Each reply's topic, stamp and time of arrival. It ends as soon as there is one."""
        self._wait_set.clear_entities()
        for subscription in self._subscriptions.values():
            self._wait_set.add_subscription(subscription.handle)
        self._wait_set.wait(max(timeout_ns, 0))
        for topic, subscription in self._subscriptions.items():
            if taken := subscription.handle.take_message(subscription.msg_type, True):
                seconds, nanoseconds = _STAMP.unpack_from(taken[0], 4)
                yield topic, seconds * 10**9 + nanoseconds, time.monotonic_ns()

    def complaints(self) -> str:
        """What the nodes have lately said is wrong."""
        said: dict[str, Any] = {}
        while taken := self._statuses.handle.take_message(DiagnosticArray, False):
            said |= {status.name: status for status in taken[0].status}
        bad = (status.message for status in said.values() if status.level != DiagnosticStatus.OK)
        return " ".join(dict.fromkeys(bad))
