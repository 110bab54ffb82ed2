"""A result with the image's size, which the GPU writes straight into the message that carries it.

To copy a depth map just once takes half as long as a small engine does. So a result borrows the
memory that the GPU wrote, until nothing refers to it. While all such memory is lent, we copy.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from mmap import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.cdr import image_start, pack_pixels
from amr_trt.core.frame import Frame
from amr_trt.core.geometry import MapAxis, Placement
from amr_trt.core.kernels import EXAMPLE_FRAME, ImageMemory, KernelMemory

# Where the pixels go, the image's size, and a `MapAxis` for its x and one for its y.
MAP_BLOCK = np.dtype(
    [
        ("target", "u8"),
        *((name, "i4", (2,)) for name in ("size", "start", "stride", "cells")),
        *((name, "f4", (2,)) for name in ("low", "step")),
    ]
)
_LOANS = 2  # For each slot.
_HEADER_ROOM = 4096


@dataclass(slots=True)
class _Loan:
    memory: mmap
    address: int  # Of its pixels, on the GPU.
    borrower: Callable[[], object] = lambda: None  # A weak reference to the last message in it.


class ResultImage:
    """For one slot. `axes` tells how the network's map lies under an image."""

    def __init__(
        self, memory: KernelMemory, kind: type, axes: Callable[[Placement], list[MapAxis]]
    ) -> None:
        self._memory, self._kind, self._axes = memory, np.dtype(kind), axes
        self._own = ImageMemory(memory, self._kind.itemsize)
        self._loans: list[_Loan] = []
        self._at = Placement(0, 0, 0, 0, 0, 0, 0)
        self._address = self._capacity = 0
        self._pixels: NDArray[Any] | None = None

    def prepare(self, frame: Frame, at: Placement) -> bytes:
        """Before a frame's work. Gives its `MAP_BLOCK`, or nothing if that is as it was."""
        if at is not self._at:
            self._resize(at)
        self._header, self._pixels = (frame.stamp_ns, frame.frame_id), None
        self._loan, address = None, self._own.address
        for loan in self._loans if 4 * len(frame.frame_id) < _HEADER_ROOM // 2 else ():
            if loan.borrower() is None:
                self._loan, address = loan, loan.address
                break
        if address == self._address:
            return b""
        self._address = address
        return address.to_bytes(8, "little") + self._geometry

    def rehearse(self) -> NDArray[Any] | None:
        """While the GPU works: what `take` will give, if that needs no copy. Do not read it yet."""
        if (pixels := self._borrowed()) is not None:
            pack_pixels(Frame(EXAMPLE_FRAME.payload, *self._header), pixels)
        return pixels

    def take(self) -> NDArray[Any]:
        """Once the frame's work is done. It may be read-only, and outlives the back end."""
        pixels, self._pixels = self._borrowed(), None
        return self._own.pixels(self._at, self._kind.type).copy() if pixels is None else pixels

    def _borrowed(self) -> NDArray[Any] | None:
        if self._pixels is None and self._loan:
            start = image_start(*self._header, self._shape, self._kind.itemsize)
            first, size = _HEADER_ROOM - len(start), len(start) + self._bytes
            self._loan.memory[first:_HEADER_ROOM] = start
            message = np.frombuffer(self._loan.memory, np.uint8, size, first)
            message.flags.writeable = False
            self._loan.borrower = weakref.ref(message)  # Every view of the pixels keeps it alive.
            self._pixels = np.ndarray(self._shape, self._kind, message, len(start))
        return self._pixels

    def _resize(self, at: Placement) -> None:
        self._shape = height, width = at.image_height, at.image_width
        self._bytes = height * width * self._kind.itemsize
        self._own.make_room(height * width)
        if self._bytes > self._capacity:  # The old memory stays, as in `ImageMemory`.
            capacity = max(1 << (self._bytes - 1).bit_length(), _HEADER_ROOM)
            found = (self._memory.lasting(_HEADER_ROOM + capacity) for _ in range(_LOANS))
            self._loans = [_Loan(host, start + _HEADER_ROOM) for host, start in filter(None, found)]
            self._capacity = capacity
        fields = 0, (width, height), *zip(*self._axes(at), strict=True)
        self._geometry, self._at, self._address = np.array(fields, MAP_BLOCK).tobytes()[8:], at, 0
