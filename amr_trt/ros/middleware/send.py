"""Publishing a large serialized message without the GIL, through rcl's C interface.

rclpy keeps the GIL while DDS sends, so every other thread would wait for a whole picture to leave.
"""

from typing import Any

import numpy as np
from rclpy.publisher import Publisher

from amr_trt.core.image import Bytes
from amr_trt.ros.middleware.rcl import RclBytes, direct
from amr_trt.ros.middleware.unspun import UnspunPublisher


class BulkPublisher(UnspunPublisher):
    def send(self, message: Bytes) -> None:
        """`message` is contiguous CDR."""
        _send(self._handle, message)


def publish_packed(publisher: Publisher, message: bytes | memoryview) -> None:
    if isinstance(message, bytes):
        publisher.publish(message)
    else:
        _send(publisher.handle, np.frombuffer(message, np.uint8))


def _send(handle: Any, message: Bytes) -> None:
    with handle:
        if (rcl := direct()) is None:
            handle.publish_raw(message.tobytes())
            return
        # Its allocator stays empty, as publishing only reads.
        outgoing = RclBytes(message.ctypes.data, message.size, message.size)
        if rcl.publish_without_gil(handle.pointer, outgoing, None):
            raise RuntimeError(f"ROS cannot publish {message.size} bytes: {rcl.pop_error()}")
