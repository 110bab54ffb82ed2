"""Depth from a raw image, or from any of image_transport's ways to compress it."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.errors import FrameError
from amr_trt.core.image import Bytes, check_size
from amr_trt.sensors.camera import tiff
from amr_trt.sensors.camera.compressed import PNG_MAGIC, decode_picture, decode_png
from amr_trt.sensors.camera.pixels import check_bytes, corrupt
from amr_trt.sensors.camera.zstd_transport import decode_zstd, is_zstd

MAX_RVL_PIXELS = 16 * 2**20  # Decoding takes some tens of bytes for each.
_ENCODINGS = {"16uc1": "u2", "mono16": "u2", "32fc1": "f4", "64fc1": "f8"}
_HEADER = struct.Struct("<i2f")  # Of `compressedDepth`: a codec, and the inverse depth's terms.
_RVL_SIZE = struct.Struct("<2I")
_MOST_DIGITS = 9  # Enough to count the pixels.


def depth_values(
    data: Bytes, width: int, height: int, step: int, encoding: str, big_endian: bool = False
) -> NDArray[Any]:
    """From the fields of a `sensor_msgs/Image`, without a copy."""
    if encoding.lower() not in _ENCODINGS:
        raise FrameError(
            f"the depth image is {encoding[:40]!r}; expected 16UC1 in mm or 32FC1 in m. "
            "Remap `depth` to a depth topic."
        )
    check_size(width, height)
    kind = np.dtype((">" if big_endian else "<") + _ENCODINGS[encoding.lower()])
    if step < width * kind.itemsize or data.size < step * height:
        raise FrameError(
            f"the {width}x{height} {encoding} depth image has step {step} and {data.size} bytes, "
            "which is too few. Correct the publisher's size, step or encoding."
        )
    return np.ndarray((height, width), kind, data, strides=(step, kind.itemsize))


def decode_depth(data: Bytes, format: str) -> NDArray[Any]:
    """From a `CompressedImage`: integers in millimetres, or floats in metres."""
    check_bytes(data.size, "the compressed depth")
    if is_zstd(format):
        return depth_values(*decode_zstd(data))
    start, in_metres = data[: _HEADER.size + 8].tobytes(), "32fc1" in format.lower()
    values = None
    if start.startswith((PNG_MAGIC, *tiff.MAGICS)):  # From `compressed`, which adds no header.
        values = decode_picture(data)
        if values.ndim == 2 and values.dtype in (("f4",) if in_metres else ("u2", "f4")):
            return values
    else:
        if start[_HEADER.size :] == PNG_MAGIC:
            values = decode_png(data[_HEADER.size :])
        elif "rvl" in format.lower():
            values = _decode_rvl(data[_HEADER.size :])
        if values is not None and values.ndim == 2 and values.dtype == np.uint16:
            return _from_inverse(values, *_HEADER.unpack_from(start)[1:]) if in_metres else values
    raise FrameError(
        f"the depth (format {format[:60]!r}) is not a 16-bit PNG, RVL, TIFF or zstd, so it holds "
        "no distances. Use the raw topic, or its `compressedDepth`."
    )


def _from_inverse(values: NDArray[np.uint16], scale: float, offset: float) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return np.where(values > 0, scale / (values - np.float32(offset)), np.nan)


def _decode_rvl(data: Bytes) -> NDArray[np.uint16]:
    """Wilson's "Fast Lossless Depth Image Compression" (2017), after the width and the height.

    It is a list of numbers. Each run gives a count of holes, a count of values, and then each
    value's step from the value before, with the sign in the lowest bit.
    """
    if data.size <= _RVL_SIZE.size or data.size % 4:
        raise corrupt("RVL depth")
    width, height = _RVL_SIZE.unpack_from(data.data)
    check_size(width, height)
    pixels, damaged = width * height, corrupt(f"{width}x{height} RVL depth")
    if pixels > MAX_RVL_PIXELS:
        raise FrameError(
            f"the RVL depth is {width}x{height}, over the limit of {MAX_RVL_PIXELS // 2**20} "
            "megapixels. Send a smaller image."
        )
    if data.size > 4 * pixels + 16:  # No pixel takes that many bytes.
        raise damaged
    numbers = _rvl_numbers(data[_RVL_SIZE.size :])
    runs, end = _rvl_runs(numbers)
    counts = numbers[(runs[:, None] + (0, 1)).reshape(-1)]
    if end > numbers.size or numbers[end:].any() or counts.sum(dtype=np.int64) != pixels:
        raise damaged
    is_step = np.ones(end, np.bool_)
    is_step[runs] = is_step[runs + 1] = False
    steps = numbers[:end][is_step]
    values = np.cumsum((steps >> 1) ^ -(steps & 1), dtype=np.int32)
    if values.size and not 0 < values.min() <= values.max() < 2**16:
        raise damaged
    depth = np.zeros(pixels, np.uint16)
    depth[np.repeat(np.tile((False, True), runs.size), counts)] = values
    return depth.reshape(height, width)


def _rvl_numbers(words: Bytes) -> NDArray[np.int32]:
    """Each is in octal, lowest digit first, in half bytes whose top bit says that more follow."""
    in_order = words.view("<u4").byteswap().view(np.uint8)  # A word fills from its top.
    halves = np.empty(2 * in_order.size, np.uint8)
    halves[::2], halves[1::2] = in_order >> 4, in_order & 15
    if halves[-1] >= 8:
        raise corrupt("RVL depth")
    # Work back from each last digit. Most numbers have one or two, so take those everywhere.
    digits, goes_on = halves & 7, halves >= 8
    is_second = np.roll(goes_on, 1)
    pairs = digits + is_second * (7 * digits + np.roll(digits, 1))
    ends = np.flatnonzero(~goes_on)
    numbers: NDArray[np.int32] = pairs.take(ends).astype(np.int32)
    longer = np.flatnonzero((is_second & np.roll(goes_on, 2)).take(ends))
    for back in range(2, _MOST_DIGITS):
        at = ends[longer] - back
        numbers[longer] = numbers[longer] << 3 | digits[at]
        longer = longer[goes_on[at - 1]]  # Before the first number, -1 finds a last digit too.
    if longer.size:
        raise corrupt("RVL depth")
    return numbers


def _rvl_runs(numbers: NDArray[np.int32]) -> tuple[NDArray[np.intp], int]:
    """Where each run starts, and where the last one ends. Only this cannot be done at once."""
    view, last, at, runs = numbers.data, numbers.size - 1, 0, []
    while at < last:
        runs.append(at)
        count = view[at + 1]
        at += 2 + count
        if not count:  # The last holes, or the zeros that fill the last word.
            break
    return np.array(runs, np.intp), at
