"""One camera frame: pixels whose layout has been checked, and the header that came with them."""

import math
import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from amr_trt.frames.encodings import BAYER, TWO_PLANES, Layout, layout_of, pixel_bytes
from amr_trt.frames.errors import FrameError

MAX_SIDE = 16384
MAX_PIXELS = 64 * 2**20
MAX_BYTES = 256 * 2**20
# Drivers round a buffer up to a page. More than that means that the fields describe another image.
_TRAILING_BYTES = 4096

Bytes = NDArray[np.uint8]


def check_size(width: int, height: int) -> None:
    """Call this before allocating anything for an image."""
    if width < 1 or height < 1:
        raise FrameError(f"the image is {width}x{height}, so it is empty. Check the camera driver.")
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise FrameError(
            f"the image is {width}x{height}, over the limit of {MAX_SIDE} a side and "
            f"{MAX_PIXELS // 2**20} megapixels. Send a smaller image."
        )


@dataclass(slots=True)
class Image:
    """`data` is flat, and holds exactly the bytes that the other fields describe.

    Kernels trust these fields, so make an Image with `checked` or `from_array`.
    """

    data: Bytes
    width: int
    height: int
    step: int
    layout: Layout
    big_endian: bool = False
    bit_depth: int = 0  # The camera's setting, as no message tells it. 0 where it is not stated.

    @property
    def white(self) -> int:
        """The largest value of a sample that has two bytes."""
        return (1 << (self.bit_depth or 16)) - 1

    @property
    def chroma_step(self) -> int:
        """The bytes in a row of the second plane."""
        return _chroma_plane(self.layout, self.width, self.height, self.step)[1]

    @classmethod
    def checked(
        cls,
        data: Bytes,
        width: int,
        height: int,
        step: int,
        encoding: str,
        big_endian: bool = False,
    ) -> "Image":
        """From the fields of a `sensor_msgs/Image`, without a copy."""
        layout = layout_of(encoding)
        check_size(width, height)
        found = f"the {width}x{height} {encoding} image"
        if layout in BAYER and min(width, height) < 3:
            raise FrameError(f"{found} is too small to demosaic. Send at least 3x3.")
        if layout in (Layout.YUYV, Layout.UYVY) and width < 2:
            raise FrameError(f"{found} has no whole pixel pair. Send at least 2 columns.")
        tight = width * height + math.prod(_chroma_plane(layout, width, height, width))
        if layout in TWO_PLANES and step > width and data.size == tight:
            step = width  # Some drivers count both planes in `step`, to keep step x height true.
        row_bytes = width * pixel_bytes(layout)
        if step < row_bytes:
            raise FrameError(
                f"{found} has step {step}, but a row needs {row_bytes} bytes. "
                "Correct the publisher's step or encoding."
            )
        size = step * height + math.prod(_chroma_plane(layout, width, height, step))
        if size > MAX_BYTES:
            raise FrameError(
                f"{found} with step {step} is over the limit of {MAX_BYTES // 2**20} MiB. "
                "Send a smaller image."
            )
        if not size <= data.size <= size + min(_TRAILING_BYTES, size // 4):
            raise FrameError(
                f"{found} with step {step} needs {size} bytes, but has {data.size}. "
                "Correct the publisher's size, step or encoding."
            )
        return cls(data[:size], width, height, step, layout, big_endian)

    @classmethod
    def from_array(cls, pixels: Bytes, encoding: str = "bgr8") -> "Image":
        """From a height x width (x channels) array of bytes; no copy if it is contiguous."""
        height, width = pixels.shape[:2]
        data = np.ascontiguousarray(pixels).reshape(-1)
        return cls.checked(data, width, height, data.size // max(height, 1), encoding)

    def stored_in(self, memory: Bytes) -> "Image":
        """The same description, over the start of other memory."""
        data, layout = memory[: self.data.size], self.layout
        return Image(
            data, self.width, self.height, self.step, layout, self.big_endian, self.bit_depth
        )


def _chroma_plane(layout: Layout, width: int, height: int, step: int) -> tuple[int, int]:
    """The second plane's rows, and the bytes in each. An odd last column has a whole pair."""
    if layout is Layout.NV24:
        return height, 2 * step
    return ((height + 1) // 2, max(step, width + width % 2)) if layout in TWO_PLANES else (0, 0)


@dataclass(slots=True)
class Frame:
    """`arrived_ns` is on the monotonic clock, since the clock behind `stamp_ns` can jump."""

    image: Image
    stamp_ns: int = 0
    frame_id: str = "camera"
    source: str = ""
    arrived_ns: int = field(default_factory=time.monotonic_ns)
