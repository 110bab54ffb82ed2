"""A frame's pixels on their way to the back end: copied once, however many models want them."""

import threading
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from amr_trt.frames.backend import Buffer
from amr_trt.frames.encodings import BAYER, TWO_PLANES
from amr_trt.frames.frame import Frame, Image
from amr_trt.frames.geometry import Placement

SMALLEST_BUFFER = 8 * 2**20  # Holds 1080p in any layout.


class BufferPool:
    """Buffers come in powers of two and are never freed early, as that stalls the whole GPU."""

    def __init__(self, allocate: Callable[[int], Buffer], ready: int) -> None:
        self._allocate = allocate
        self._lock = threading.Lock()
        self._free = [allocate(SMALLEST_BUFFER) for _ in range(ready)]

    def borrow(self, size: int) -> Buffer:
        with self._lock:
            for index in reversed(range(len(self._free))):  # The last one used is still in cache.
                if self._free[index].array.size >= size:
                    return self._free.pop(index)
            return self._allocate(max(SMALLEST_BUFFER, 1 << (size - 1).bit_length()))

    def give_back(self, buffer: Buffer) -> None:
        with self._lock:
            self._free.append(buffer)


class Parcel:
    """A frame, and how many models still need it. The pipeline's lock guards `readers`."""

    __slots__ = ("_image", "_lock", "_placements", "buffer", "frame", "readers")

    def __init__(
        self, frame: Frame, buffer: Buffer | None, placements: tuple[Placement, ...] | None
    ) -> None:
        """With a `buffer`, the pixels are in it already. Without `placements`, all rows count."""
        self.frame, self.buffer, self._placements = frame, buffer, placements
        self.readers = 0
        self._image: Image | None = None
        self._lock = threading.Lock()

    def stage(self, pool: BufferPool) -> tuple[Buffer, Image]:
        """Done only when a model starts on the frame, so that one which is shed costs no copy."""
        with self._lock:
            if self.buffer is not None and self._image is not None:
                return self.buffer, self._image
            source = image = self.frame.image
            rows = None
            if self._placements and source.layout not in _READS_OTHER_ROWS:
                rows = _rows_if_few(self._placements)
            if self.buffer is None:
                self.buffer = pool.borrow(source.data.size)
                image = source.stored_in(self.buffer.array)
                _copy(source, image, rows)
            self.buffer.commit(source.data.size, sparse=rows is not None)
            self._image = image
            return self.buffer, image

    def release(self, pool: BufferPool) -> None:
        self.readers -= 1
        if self.readers == 0 and self.buffer is not None:
            pool.give_back(self.buffer)
            self.buffer = None


_READS_OTHER_ROWS = BAYER | TWO_PLANES


@lru_cache(maxsize=64)
def _rows_if_few(placements: tuple[Placement, ...]) -> NDArray[np.bool_] | None:
    """Shrinking 1080p to 416 reads 43% of the rows, and the copy is the host's largest cost."""
    rows: NDArray[np.bool_] = np.logical_or.reduce([p.sampled_rows() for p in placements])
    return rows if rows.mean() < 0.75 else None


def _copy(source: Image, target: Image, rows: NDArray[np.bool_] | None) -> None:
    if rows is None:
        np.copyto(target.data, source.data)
    else:
        row = np.dtype((np.void, source.step))
        np.copyto(target.data.view(row), source.data.view(row), where=rows)
