"""An image as `zstd_image_transport` sends it: its fields, and then its data compressed."""

import struct
import zlib
from typing import NamedTuple

import numpy as np
import zstandard

from amr_trt.core.errors import FrameError
from amr_trt.core.image import MAX_BYTES, Bytes, check_size
from amr_trt.sensors.camera.pixels import check_bytes, corrupt

_HEADER = struct.Struct("<II?II")  # Height, width, byte order, step, and the encoding's length.
_LONGEST_ENCODING = 200
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS
_PAGE_BYTES = 4096


class RawImage(NamedTuple):
    """The fields of a `sensor_msgs/Image`, not yet checked against each other."""

    data: Bytes
    width: int
    height: int
    step: int
    encoding: str
    big_endian: bool


def is_zstd(format: str) -> bool:
    return "zstd" in format.lower()


def encoding_of(data: Bytes) -> str:
    length = _HEADER.unpack_from(data.data)[-1] if data.size >= _HEADER.size else 0
    if not 0 < length <= _LONGEST_ENCODING:
        raise corrupt("zstd image")
    return data[_HEADER.size : _HEADER.size + length].tobytes().decode("latin-1")


def decode_zstd(data: Bytes) -> RawImage:
    encoding = encoding_of(data)
    height, width, big_endian, step, length = _HEADER.unpack_from(data.data)
    check_size(width, height)
    check_bytes(step * height, f"the {width}x{height} zstd image, once decoded,")
    # NV24 has two more planes than `step` counts, and drivers round a buffer up to a page.
    most = min(3 * step * height, MAX_BYTES) + _PAGE_BYTES
    pixels = _inflated(data[_HEADER.size + length :].data, most)
    if pixels is None:
        raise corrupt(f"{width}x{height} zstd image")
    if len(pixels) > most:
        raise FrameError(
            f"the {width}x{height} zstd image holds more than {most} bytes. "
            "Correct the publisher's size, step or encoding."
        )
    return RawImage(np.frombuffer(pixels, np.uint8), width, height, step, encoding, big_endian)


def _inflated(packed: memoryview, most: int) -> bytes | None:
    """It stops one byte past `most`. Despite its name, Jazzy's transport writes gzip."""
    try:
        if packed[:4] == zstandard.FRAME_HEADER:
            return bytes(zstandard.ZstdDecompressor().stream_reader(packed).read(most + 1))
        stream = zlib.decompressobj(_ZLIB_OR_GZIP)
        pixels = stream.decompress(packed, most + 1)
    except (zlib.error, zstandard.ZstdError):
        return None
    return pixels if stream.eof or len(pixels) > most else None
