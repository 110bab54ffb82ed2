"""The bytes that image_transport's plugins send, made in the plainest way."""

import gzip
import struct
from itertools import groupby

import numpy as np


def as_data(raw):
    return np.frombuffer(bytes(raw), np.uint8)


def zstd(pixels, encoding, compress=gzip.compress, height=None):
    """`height` is for an encoding whose array has more rows than its picture."""
    big_endian, step = pixels.dtype.byteorder == ">", pixels[0].nbytes
    size = height or len(pixels), pixels.shape[1]
    fields = struct.pack("<II?II", *size, big_endian, step, len(encoding))
    return as_data(fields + encoding.encode() + compress(pixels.tobytes()))


def rvl(values, terms=(0, 0)):
    flat, numbers, previous = values.ravel().tolist(), [], 0
    runs = [list(run) for _, run in groupby(flat, bool)]
    runs = [[]] * bool(flat[0]) + runs + [[]] * (not flat[-1])
    for holes, run in zip(runs[::2], runs[1::2], strict=True):
        numbers += len(holes), len(run)
        for value in run:
            step, previous = value - previous, value
            numbers.append(2 * step if step >= 0 else -2 * step - 1)
    digits = []
    for number in numbers:
        *low, top = (int(digit) for digit in reversed(f"{number:o}"))
        digits += [f"{8 + digit:x}" for digit in low] + [str(top)]
    digits += "0" * (-len(digits) % 8)
    words = np.frombuffer(bytes.fromhex("".join(digits)), ">u4").astype("<u4")
    return as_data(struct.pack("<i2f2I", 0, *terms, *values.shape[::-1]) + words.tobytes())
