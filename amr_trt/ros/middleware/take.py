"""Taking a serialized message straight into memory of our choice, through rcl's C interface.

rclpy takes it into memory of its own and copies that to `bytes`, and the pixels would then need a
third copy to reach the GPU. Humble and Jazzy share these structs.
"""

import ctypes
import sys
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, c_char, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy

from amr_trt.core.image import Bytes

_NOTHING_TO_TAKE = 401
_NO_SEQUENCE = 2**64 - 1
_BRISK_SWITCH_S = 0.0005

_Allocate = CFUNCTYPE(c_void_p, c_size_t, c_void_p)
_Free = CFUNCTYPE(None, c_void_p, c_void_p)
_Reallocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_void_p)
_AllocateZeros = CFUNCTYPE(c_void_p, c_size_t, c_size_t, c_void_p)


class _ByteArray(Structure):
    """`rcutils_uint8_array_t`, which ends in its `rcutils_allocator_t`."""

    _fields_ = (
        ("buffer", c_void_p),
        ("length", c_size_t),
        ("capacity", c_size_t),
        ("allocate", _Allocate),
        ("deallocate", _Free),
        ("reallocate", _Reallocate),
        ("zero_allocate", _AllocateZeros),
        ("state", c_void_p),
    )


class _Info(Structure):
    """`rmw_message_info_t`. The size of its tail differs between releases, and is under 64."""

    _fields_ = (("stamps", c_int64 * 2), ("sequence", c_uint64), ("tail", c_char * 256))


class _Error(Structure):
    _fields_ = (("text", c_char * 1024),)


_ros = ctypes.PyDLL(_rclpy.__file__)  # A name is also sought in the libraries that it links.
_take_with_gil = _ros.rcl_take_serialized_message
_take_without_gil = ctypes.CDLL(_rclpy.__file__).rcl_take_serialized_message
_take_with_gil.argtypes = _take_without_gil.argtypes = (
    c_void_p,
    POINTER(_ByteArray),
    POINTER(_Info),
    c_void_p,
)
_ros.rcutils_get_error_string.restype = _Error


class Taken(NamedTuple):
    message: memoryview
    sequence: int | None  # The publisher's count, where the middleware gives it.


class Taker:
    """For one thread. `room` is asked for memory of at least a size, once for each message."""

    def __init__(self, room: Callable[[int], Bytes]) -> None:
        self._allocator = _Allocator(room)
        self._info = _Info()
        # A message with no capacity makes every middleware call `reallocate`, and only that.
        self._message = _ByteArray(
            allocate=_Allocate(lambda size, state: None),
            deallocate=_Free(lambda address, state: None),
            reallocate=_Reallocate(self._allocator.reallocate),
            zero_allocate=_AllocateZeros(lambda count, size, state: None),
        )

    def take(self, subscription: Any) -> Taken | None:
        """`subscription` is rclpy's handle, which must outlast the call."""
        message, allocator = self._message, self._allocator
        message.buffer, message.length, message.capacity = None, 0, 0
        # Giving up the GIL lets other cameras work meanwhile. But it must be won back twice, and
        # by default a busy thread of the host's keeps it for 5 ms each time.
        take = _take_without_gil if sys.getswitchinterval() < _BRISK_SWITCH_S else _take_with_gil
        status = take(subscription.pointer, message, self._info, None)
        memory, error = allocator.memory, allocator.error
        allocator.memory = allocator.error = None
        if status == _NOTHING_TO_TAKE:
            return None
        if status:
            reason = _ros.rcutils_get_error_string().text.decode(errors="replace")
            _ros.rcutils_reset_error()
            raise error or RuntimeError(f"ROS cannot take a message: {reason}")
        sequence = None if self._info.sequence == _NO_SEQUENCE else self._info.sequence
        return Taken(memoryview(b"") if memory is None else memory.data[: message.length], sequence)


class _Allocator:
    """What rcl calls for memory, and what came of that.

    Within `Taker` it would close a reference cycle, and keep `room`'s buffers after a cleanup.
    """

    def __init__(self, room: Callable[[int], Bytes]) -> None:
        self._room = room
        self.memory: Bytes | None = None
        self.error: BaseException | None = None

    def reallocate(self, address: int | None, size: int, state: int | None) -> int | None:
        try:
            memory = self._room(size)
            if address or memory.nbytes < size:
                raise RuntimeError(f"ROS asked twice for memory, or got less than {size} bytes")
            self.memory = memory
            return ctypes.addressof(c_char.from_buffer(memory.data))
        except BaseException as error:  # None can pass through C.
            self.error = error
            return None
