"""A picture as each kind of camera would send it. This shares no code with the decoders."""

from dataclasses import dataclass

import numpy as np

from amr_trt.core.image import Image

COLOUR = ("bgr8", "rgb8", "bgra8", "rgba8", "8UC3", "8UC4")
COLOUR += ("bgr16", "rgb16", "bgra16", "rgba16", "16UC3", "16UC4")
GREY = ("mono8", "8UC1", "mono16")
YUV = ("yuyv", "yuv422_yuy2", "uyvy", "yuv422", "nv12", "nv21", "nv24")
MOSAIC = ("bayer_rggb8", "bayer_grbg8", "bayer_gbrg8", "bayer_bggr8")
MOSAIC += tuple(name.replace("8", "16") for name in MOSAIC)
ALL = COLOUR + GREY + YUV + MOSAIC
WIDE = tuple(name for name in ALL if "16" in name)


@dataclass
class Encoded:
    data: np.ndarray
    width: int
    height: int
    step: int
    encoding: str
    big_endian: bool

    def image(self):
        return Image.checked(**vars(self))


def grey(bgr):
    return np.rint(bgr @ [0.114, 0.587, 0.299]).astype(np.uint8)


def wall_and_floor(level=100, width=64, height=64):
    """The plainest picture that a working camera gives. Its brightest part is at `level`."""
    picture = np.full((height, width, 3), level, np.uint8)
    picture[height // 2 :] //= 2
    return picture


def encode(bgr, encoding, padding=0, big_endian=False):
    height, width = bgr.shape[:2]
    planes = [np.uint8(p).reshape(len(p), -1) for p in _planes(bgr, encoding)]
    if encoding in WIDE:
        high = planes[0]
        low = high ^ 0x55  # Unequal, so that the wrong byte order shows.
        planes = [np.dstack([high, low] if big_endian else [low, high]).reshape(height, -1)]
    step = planes[0].shape[1] + padding
    padded = [
        np.pad(plane, ((0, 0), (0, max(length - plane.shape[1], 0))), constant_values=201)
        for plane, length in zip(planes, (step, step << (encoding == "nv24")), strict=False)
    ]
    data = np.concatenate([plane.ravel() for plane in padded])
    return Encoded(data, width, height, step, encoding, big_endian)


def in_bits(bgr, bit_depth, big_endian=False, encoding="mono16"):
    """Samples whose white is that of `bit_depth`, which the message does not tell."""
    (levels,) = _planes(bgr, encoding)
    values = np.rint(levels / 255 * (2**bit_depth - 1)).astype(">u2" if big_endian else "<u2")
    if values.shape[2:] == (4,):
        values[..., 3] = 65535
    height, width = values.shape[:2]
    data = np.frombuffer(values.tobytes(), np.uint8)
    return Encoded(data, width, height, data.size // height, encoding, big_endian)


def _planes(bgr, encoding):
    height, width = bgr.shape[:2]
    if encoding in COLOUR:
        pixels = bgr[..., ::-1] if encoding.startswith("rgb") else bgr
        alpha = "a" in encoding or encoding.endswith("C4")
        return [np.dstack([pixels, np.full((height, width), 77)]) if alpha else pixels]
    if encoding in GREY:
        return [grey(bgr)]
    if encoding in MOSAIC:
        tile = np.array(["bgr".index(letter) for letter in encoding[6:10]]).reshape(2, 2)
        y, x = np.indices((height, width))
        return [bgr[y, x, tile[y % 2, x % 2]]]
    matrix = [[24.966, 112.0, -18.214], [128.553, -74.203, -93.786], [65.481, -37.797, 112.0]]
    y, u, v = np.moveaxis(np.rint(bgr / 255 @ matrix + [16, 128, 128]), 2, 0)
    if encoding == "nv24":
        return [y, np.dstack([u, v])]
    if encoding.startswith("nv"):
        return [y, np.dstack([u, v] if encoding == "nv12" else [v, u])[::2, ::2]]
    chroma = np.dstack([u, v])[:, ::2].reshape(height, -1)[:, :width]
    return [np.dstack([y, chroma] if encoding in ("yuyv", "yuv422_yuy2") else [chroma, y])]
