"""A camera and a subscriber in one thread, to drive nodes in another process and time them."""

import ctypes
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from time import monotonic_ns

import rclpy
from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy
from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Detection2DArray

from amr_trt.ros.names import topic_name
from amr_trt.ros.start import private_context

_NUMBER = struct.Struct("<i")  # The stamp's seconds, which follow the 4 bytes that open CDR.


def private_node(stack: ExitStack, namespace: str) -> Node:
    node = rclpy.create_node("probe", namespace=namespace, context=private_context(stack))
    stack.callback(node.destroy_node)
    return node


def stamp_in_place(message: bytes, stamp: bytes) -> None:
    """rclpy takes only `bytes`, and a new one costs milliseconds."""
    address = ctypes.cast(ctypes.c_char_p(message), ctypes.c_void_p).value or 0
    ctypes.memmove(address + 4, stamp, len(stamp))


class Probe(ExitStack):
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
