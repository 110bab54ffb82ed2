"""Publishing a large serialized message without the GIL, through rcl's C interface.

rclpy keeps the GIL while DDS sends, so every other thread would wait for a whole picture to leave.
"""

import ctypes
from ctypes import POINTER, Structure, c_size_t, c_void_p

from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy

from amr_trt.core.image import Bytes
from amr_trt.ros.middleware.unspun import UnspunPublisher


class _Outgoing(Structure):
    """`rcutils_uint8_array_t`. Its allocator stays empty, as publishing only reads."""

    _fields_ = (
        ("buffer", c_void_p),
        ("length", c_size_t),
        ("capacity", c_size_t),
        ("allocator", c_void_p * 5),
    )


_ros = ctypes.CDLL(_rclpy.__file__)  # A name is also sought in the libraries that it links.
_ros.rcl_publish_serialized_message.argtypes = (c_void_p, POINTER(_Outgoing), c_void_p)


class BulkPublisher(UnspunPublisher):
    def send(self, message: Bytes) -> None:
        """`message` is contiguous CDR."""
        outgoing = _Outgoing(message.ctypes.data, message.size, message.size)
        with self._handle:
            status = _ros.rcl_publish_serialized_message(self._handle.pointer, outgoing, None)
        if status:
            _ros.rcutils_reset_error()
            raise RuntimeError(f"ROS cannot publish {message.size} bytes (rcl's code {status})")
