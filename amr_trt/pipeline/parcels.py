"""A frame's pixels on their way to the back end: copied once, however many models want them."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from amr_trt.frames.backend import Buffer
from amr_trt.frames.encodings import BAYER, TWO_PLANES
from amr_trt.frames.frame import Frame, Image
from amr_trt.frames.geometry import Placement
from amr_trt.pipeline.copying import Copier, Helper, Rows

SMALLEST_BUFFER = 8 * 2**20  # Holds 1080p in any layout of 8 bits.


class BufferPool:
    """Buffers come in powers of two and are never freed early, as that stalls the whole GPU."""

    def __init__(self, allocate: Callable[[int], Buffer], ready: int) -> None:
        self._allocate = allocate
        self._lock = threading.Lock()
        self._free = [allocate(SMALLEST_BUFFER) for _ in range(ready)]
        self._own = set(self._free)

    def borrow(self, size: int) -> Buffer:
        with self._lock:
            for index in reversed(range(len(self._free))):  # The last one used is still in cache.
                if self._free[index].array.size >= size:
                    return self._free.pop(index)
            buffer = self._allocate(max(SMALLEST_BUFFER, 1 << (size - 1).bit_length()))
            self._own.add(buffer)
            return buffer

    def give_back(self, buffer: Buffer) -> None:
        """One that was not borrowed here stays its owner's."""
        with self._lock:
            if buffer in self._own:
                self._free.append(buffer)


class Shape:
    """What follows from a camera's image size and layout, worked out once while they last."""

    def __init__(
        self,
        image: Image,
        placements: Sequence[Placement],
        whole: bool,
        epoch: int = 0,
        helper: Helper | None = None,
    ) -> None:
        self.key = image.width, image.height, image.layout
        self.placements = placements
        self.epoch = epoch  # The scheduler's, which an update moves on.
        # Shrinking 1080p to 416 reads 43% of the rows, so only those are copied.
        self.rows: Rows = None
        if not whole and image.layout not in BAYER | TWO_PLANES:  # These read other rows too.
            rows = np.logical_or.reduce([placement.sampled_rows() for placement in placements])
            self.rows = rows if rows.mean() < 0.75 else None
        self.copier = Copier(helper, self.rows)


class Parcel:
    """A frame, and how many hold it, its maker first. The pipeline's lock guards `readers`."""

    __slots__ = ("_image", "_lock", "buffer", "frame", "readers", "shape")

    def __init__(self, frame: Frame, buffer: Buffer | None, shape: Shape) -> None:
        """With a `buffer`, the pixels are in it already."""
        self.frame, self.buffer, self.shape = frame, buffer, shape
        self.readers = 1
        self._image: Image | None = None
        self._lock = threading.Lock()

    def stage(self, pool: BufferPool) -> tuple[Buffer, Image]:
        """Done only when a model starts on the frame, so that one which is shed costs no copy."""
        with self._lock:
            if self.buffer is not None and self._image is not None:
                return self.buffer, self._image
            source = image = self.frame.image
            if self.buffer is None:
                self.buffer = pool.borrow(source.data.size)
                image = source.stored_in(self.buffer.array)
                self.shape.copier.copy(source, image)
            self.buffer.commit(image.data, self.shape.rows is not None)
            self._image = image
            return self.buffer, image

    def release(self, pool: BufferPool) -> None:
        self.readers -= 1
        if self.readers == 0 and self.buffer is not None:
            pool.give_back(self.buffer)
            self.buffer = None
