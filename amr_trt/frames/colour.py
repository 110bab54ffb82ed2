"""Any layout to BGR on the CPU. The preprocessing kernel is held against this."""

from functools import cache
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.frames.encodings import TWO_PLANES, Layout, pixel_bytes
from amr_trt.frames.frame import Bytes, Image

_CONVERSIONS = {
    Layout.RGB: cv2.COLOR_RGB2BGR,
    Layout.BGRA: cv2.COLOR_BGRA2BGR,
    Layout.RGBA: cv2.COLOR_RGBA2BGR,
    Layout.MONO8: cv2.COLOR_GRAY2BGR,
    Layout.YUYV: cv2.COLOR_YUV2BGR_YUY2,
    Layout.UYVY: cv2.COLOR_YUV2BGR_UYVY,
    Layout.NV12: cv2.COLOR_YUV2BGR_NV12,
    Layout.NV21: cv2.COLOR_YUV2BGR_NV21,
    # OpenCV names a pattern from its second row and column; ROS from its first.
    Layout.BAYER_RGGB: cv2.COLOR_BayerBG2BGR,
    Layout.BAYER_GRBG: cv2.COLOR_BayerGB2BGR,
    Layout.BAYER_GBRG: cv2.COLOR_BayerGR2BGR,
    Layout.BAYER_BGGR: cv2.COLOR_BayerRG2BGR,
}
# OpenCV cannot convert NV24, so these are its numbers for the other kinds of YUV: limited-range
# BT.601. Each row takes Y, U, V and 1.
_FROM_YUV = np.array([[1.164, 2.018, 0], [1.164, -0.391, -0.813], [1.164, 0, 1.596]])
_FROM_YUV = np.column_stack([_FROM_YUV, -_FROM_YUV @ (16, 128, 128)])


def to_bgr(image: Image) -> Bytes:
    """Height x width x 3. It may be a view of the image."""
    width, height, layout = image.width, image.height, image.layout.narrow
    rows = image.data[: image.step * height].reshape(height, image.step)
    pixels: Bytes = rows[:, : width * pixel_bytes(image.layout)].reshape(height, width, -1)
    if image.layout.is_wide:
        wide = np.ascontiguousarray(pixels).view(">u2" if image.big_endian else "<u2")
        pixels = to_levels(wide, image.white)
    if layout is Layout.BGR:
        return pixels
    if layout is Layout.NV24:
        chroma = _chroma(image)[:, : 2 * width].reshape(height, width, 2)
        return cast(Bytes, cv2.transform(np.dstack([np.maximum(pixels, 16), chroma]), _FROM_YUV))
    if layout in TWO_PLANES:
        pixels = _even_planes(image, pixels[..., 0])
    elif layout in (Layout.YUYV, Layout.UYVY) and width % 2:
        # The odd last pixel has no V of its own, so it takes its neighbour's.
        pixels = np.concatenate([pixels, pixels[:, -2:-1]], axis=1)
    return cast(Bytes, cv2.cvtColor(pixels, _CONVERSIONS[layout])[:height, :width])


def to_levels(wide: NDArray[np.uint16], white: int) -> Bytes:
    """Values from 0 to `white` as the model's 0 to 255. Those above it are white too."""
    return _levels(white).take(wide)


@cache
def _levels(white: int) -> Bytes:
    levels = (np.minimum(np.arange(2**16), white) * 255 + white // 2) // white
    return np.asarray(levels, np.uint8)


def _even_planes(image: Image, luma: Bytes) -> Bytes:
    """Both planes in one array with even sides, which is all that OpenCV takes."""
    luma = np.pad(luma, ((0, image.height % 2), (0, image.width % 2)))
    return np.concatenate([luma, _chroma(image)[:, : luma.shape[1]]])


def _chroma(image: Image) -> Bytes:
    return image.data[image.step * image.height :].reshape(-1, image.chroma_step)
