"""Device and pinned memory, allocated once and freed together."""

from contextlib import ExitStack
from ctypes import addressof, c_char
from mmap import mmap

import numpy as np
import pycuda.driver as pycuda
from cuda.bindings import driver

from amr_trt.backends.cuda.device import Device, Event, Stream, check
from amr_trt.core.image import Bytes

_WORD = 16  # Kernels fetch a payload in whole words.


class Arena(ExitStack):
    """Owns GPU resources. Use it, and close it, with the device current."""

    def device(self, size: int) -> int:
        """The address of new device memory, which holds anything."""
        allocation = pycuda.mem_alloc(max(size, 1))
        self.callback(allocation.free)
        return int(allocation)

    def filled(self, content: Bytes, stream: Stream) -> int:
        address = self.device(content.nbytes)
        stream.upload(address, content.ctypes.data, content.nbytes)
        stream.wait()
        return address

    def event(self, sleeping: bool = False, timed: bool = False) -> Event:
        event = Event(sleeping, timed)
        self.callback(event.close)
        return event

    def stream(self, urgency: int | None = None) -> Stream:
        stream = Stream(urgency)
        self.callback(stream.close)
        return stream

    def pinned(self, size: int) -> tuple[Bytes, int]:
        """Mapped pinned memory, and its address on the device. No view may outlive the arena."""
        array = pycuda.pagelocked_zeros(size, np.uint8, mem_flags=pycuda.host_alloc_flags.DEVICEMAP)
        self.callback(array.base.free)
        return array, int(array.base.get_device_pointer())

    def registered(self, size: int) -> tuple[mmap, int] | None:
        """As `pinned`, but ordinary memory again once the arena has closed. None if refused."""
        memory = mmap(-1, size)
        host = addressof(c_char.from_buffer(memory))
        if driver.cuMemHostRegister(host, size, driver.CU_MEMHOSTREGISTER_DEVICEMAP)[0]:
            return None
        self.callback(lambda _: driver.cuMemHostUnregister(host), memory)  # Which keeps it so long.
        return memory, int(check(driver.cuMemHostGetDevicePointer(host, 0)))


class PinnedBuffer:
    """A frame's payload. Kernels read it at `address`, after `uploaded` if that is set.

    Orin's GPU shares the host's memory, so there a copy is pure cost. A discrete GPU reads mapped
    memory across PCIe, which beats copying the frame only if a kernel reads it once.
    """

    def __init__(
        self, device: Device, arena: Arena, size: int, memory: str, uploads: Stream
    ) -> None:
        size = -(-size // _WORD) * _WORD
        self.array, self._mapped = arena.pinned(size)
        self.address, self._host = self._mapped, self.array.ctypes.data
        self.uploaded: Event | None = None
        self._device, self._memory, self._uploads = device, memory, uploads
        if memory != "mapped":
            self._twin, self._event = arena.device(size), arena.event()

    def commit(self, data: Bytes, read_once: bool) -> None:
        # A message's header comes first. NumPy's own way to an address runs much Python.
        start = addressof(c_char.from_buffer(data.data)) - self._host if data.size else 0
        if not 0 <= start <= self.array.size - data.size:
            raise ValueError("a frame's payload is not in the buffer that came with it")
        if self._memory == "mapped" or (self._memory == "auto" and read_once):
            self.address, self.uploaded = self._mapped + start, None
            return
        self._device.bind()
        self._uploads.upload(self._twin, self._host + start, data.size)
        self._uploads.record(self._event)
        self.address, self.uploaded = self._twin, self._event
