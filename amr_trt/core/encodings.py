"""The pixel layouts that we read, and the names that ROS gives them."""

import re
from enum import IntEnum

from amr_trt.core.errors import FrameError, suggest


class Layout(IntEnum):
    """The kernels get these as constants of the same names."""

    BGR = 0
    RGB = 1
    BGRA = 2
    RGBA = 3
    MONO8 = 4
    MONO16 = 5
    YUYV = 6
    UYVY = 7
    NV12 = 8
    NV21 = 9
    BAYER_RGGB = 10
    BAYER_GRBG = 11
    BAYER_GBRG = 12
    BAYER_BGGR = 13
    NV24 = 14
    BGR16 = 15
    RGB16 = 16
    BGRA16 = 17
    RGBA16 = 18
    BAYER_RGGB16 = 19
    BAYER_GRBG16 = 20
    BAYER_GBRG16 = 21
    BAYER_BGGR16 = 22

    @property
    def narrow(self) -> "Layout":
        """The same arrangement of samples, with one byte for each."""
        return _NARROW.get(self, self)

    @property
    def is_wide(self) -> bool:
        """Whether each sample has two bytes."""
        return self in _NARROW


_NARROW = {
    layout: Layout.MONO8 if layout is Layout.MONO16 else Layout[layout.name.removesuffix("16")]
    for layout in Layout
    if layout.name.endswith("16")
}

# The first name of each layout is the one that we write. Where a name gives no order of colours,
# it is OpenCV's, as cv_bridge assumes.
ENCODINGS = {
    "bgr8": Layout.BGR,
    "8uc3": Layout.BGR,
    "rgb8": Layout.RGB,
    "bgra8": Layout.BGRA,
    "8uc4": Layout.BGRA,
    "rgba8": Layout.RGBA,
    "bgr16": Layout.BGR16,
    "16uc3": Layout.BGR16,
    "rgb16": Layout.RGB16,
    "bgra16": Layout.BGRA16,
    "16uc4": Layout.BGRA16,
    "rgba16": Layout.RGBA16,
    "mono8": Layout.MONO8,
    "8uc1": Layout.MONO8,
    "mono16": Layout.MONO16,
    "yuyv": Layout.YUYV,
    "yuv422_yuy2": Layout.YUYV,
    "uyvy": Layout.UYVY,
    "yuv422": Layout.UYVY,
    "nv12": Layout.NV12,
    "nv21": Layout.NV21,
    "nv24": Layout.NV24,
    "bayer_rggb8": Layout.BAYER_RGGB,
    "bayer_grbg8": Layout.BAYER_GRBG,
    "bayer_gbrg8": Layout.BAYER_GBRG,
    "bayer_bggr8": Layout.BAYER_BGGR,
    "bayer_rggb16": Layout.BAYER_RGGB16,
    "bayer_grbg16": Layout.BAYER_GRBG16,
    "bayer_gbrg16": Layout.BAYER_GBRG16,
    "bayer_bggr16": Layout.BAYER_BGGR16,
}
BAYER = frozenset(layout for layout in Layout if layout.name.startswith("BAYER"))
TWO_PLANES = frozenset({Layout.NV12, Layout.NV21, Layout.NV24})
_SAMPLES = {
    Layout.BGR: 3,
    Layout.RGB: 3,
    Layout.BGRA: 4,
    Layout.RGBA: 4,
    Layout.YUYV: 2,
    Layout.UYVY: 2,
}
_PIXEL_BYTES = {layout: _SAMPLES.get(layout.narrow, 1) << layout.is_wide for layout in Layout}
_DEPTH = re.compile(r"compresseddepth|\b(16uc1|32fc1|64fc1)\b", re.IGNORECASE)
_NUMBERS = re.compile(r"(8|16|32|64)[usf]c[0-9]*")


def pixel_bytes(layout: Layout) -> int:
    """Bytes per pixel in the first plane."""
    return _PIXEL_BYTES[layout]


def is_depth(name: str) -> bool:
    """Whether an `Image`'s encoding, or a `CompressedImage`'s format, says that it holds depth.

    `mono16` does not. It is a picture, unless the user has named its topic as depth.
    """
    return _DEPTH.search(name[:200]) is not None


def refuse_depth(name: str) -> None:
    """For the encoding or format of what a model is to see."""
    if is_depth(name):
        raise FrameError(
            f"the image is {name[:60]}, which holds depth, and the model needs colour. "
            "Remap `image` to a colour topic."
        )


def layout_of(encoding: str) -> Layout:
    name = encoding.lower()
    if name in ENCODINGS:
        return ENCODINGS[name]
    refuse_depth(encoding)
    if _NUMBERS.fullmatch(name):
        raise FrameError(
            f"the encoding {encoding[:40]!r} is a table of numbers, and does not say what its "
            "channels are or which value is white. Publish it as bgr8, mono8, yuyv or the like."
        )
    raise FrameError(
        f"the encoding {encoding[:40]!r} is not supported. {suggest(name[:40], ENCODINGS)}"
    )
