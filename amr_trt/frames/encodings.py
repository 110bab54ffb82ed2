"""The pixel layouts that we read, and the names that ROS gives them."""

from enum import IntEnum

from amr_trt.frames.errors import FrameError, suggest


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


ENCODINGS = {
    "bgr8": Layout.BGR,
    "8uc3": Layout.BGR,  # OpenCV's order, as cv_bridge assumes
    "rgb8": Layout.RGB,
    "bgra8": Layout.BGRA,
    "rgba8": Layout.RGBA,
    "mono8": Layout.MONO8,
    "8uc1": Layout.MONO8,
    "mono16": Layout.MONO16,
    "yuyv": Layout.YUYV,
    "yuv422_yuy2": Layout.YUYV,
    "uyvy": Layout.UYVY,
    "yuv422": Layout.UYVY,
    "nv12": Layout.NV12,
    "nv21": Layout.NV21,
    "bayer_rggb8": Layout.BAYER_RGGB,
    "bayer_grbg8": Layout.BAYER_GRBG,
    "bayer_gbrg8": Layout.BAYER_GBRG,
    "bayer_bggr8": Layout.BAYER_BGGR,
}
BAYER = frozenset(layout for layout in Layout if layout >= Layout.BAYER_RGGB)
TWO_PLANES = frozenset({Layout.NV12, Layout.NV21})
_WIDE_PIXELS = {
    Layout.BGR: 3,
    Layout.RGB: 3,
    Layout.BGRA: 4,
    Layout.RGBA: 4,
    Layout.MONO16: 2,
    Layout.YUYV: 2,
    Layout.UYVY: 2,
}


def pixel_bytes(layout: Layout) -> int:
    """Bytes per pixel in the first plane."""
    return _WIDE_PIXELS.get(layout, 1)


def layout_of(encoding: str) -> Layout:
    name = encoding.lower()
    if name in ENCODINGS:
        return ENCODINGS[name]
    if name in ("16uc1", "32fc1"):
        raise FrameError(
            f"the image is {encoding}, which holds depth, and the model needs colour. "
            "Remap `image` to a colour topic."
        )
    raise FrameError(
        f"the encoding {encoding[:40]!r} is not supported. {suggest(name[:40], ENCODINGS)}"
    )
