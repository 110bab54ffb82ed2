"""Serialized image messages to frames, reading the pixels where they lie."""

import re
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.frames.encodings import is_depth
from amr_trt.frames.errors import FrameError
from amr_trt.frames.frame import Bytes, Frame, Image
from amr_trt.sources.compressed import decode
from amr_trt.sources.compressed_depth import decode_depth, depth_values
from amr_trt.sources.zstd_transport import encoding_of, is_zstd

IMAGE, COMPRESSED_IMAGE = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
CAMERA_INFO, TF = "sensor_msgs/msg/CameraInfo", "tf2_msgs/msg/TFMessage"
# What image_transport adds to a raw topic's name. The earlier ones keep more of depth.
TRANSPORTS = ("zstd", "compressedDepth", "compressed")
MAX_TEXT_BYTES = 1024  # Each detection repeats the frame_id.
_PLAIN_CDR = (b"\0\0", b"\0\1", b"\0\6", b"\0\7")  # Versions 1 and 2 lay these messages out alike.
# A depth camera's pictures are often under a name with "depth" in it too.
_NOT_DISTANCE = re.compile(r"(?<![a-z])(ir(?![a-z])|infra|amplitude|intensity|confidence)")


class _Reader:
    def __init__(self, message: bytes | memoryview) -> None:
        if bytes(message[:2]) not in _PLAIN_CDR:
            raise FrameError("the message is not plain CDR. Check the publisher's middleware.")
        self._message, self._at = message, 4
        self.order = "<" if message[1] & 1 else ">"

    def word(self, kind: str = "I") -> int:
        self._at += -self._at % 4
        value: int = struct.unpack_from(self.order + kind, self._message, self._take(4))[0]
        return value

    def flag(self) -> bool:
        return self._message[self._take(1)] != 0

    def text(self) -> str:
        size = self.word()
        if size > MAX_TEXT_BYTES:
            raise FrameError(
                f"the message has a text of {size} bytes, over the limit of {MAX_TEXT_BYTES}. "
                "Shorten its frame_id or encoding."
            )
        start = self._take(size)
        return str(self._message[start : start + max(size - 1, 0)], "utf-8", "surrogateescape")

    def data(self) -> Bytes:
        size = self.word()
        return np.frombuffer(self._message, np.uint8, size, self._take(size))

    def header(self) -> tuple[int, str]:
        seconds, nanoseconds = self.word("i"), self.word()
        if nanoseconds >= 10**9:
            raise FrameError(
                f"the stamp's nanosec is {nanoseconds}, a second or more. Correct the publisher."
            )
        return seconds * 10**9 + nanoseconds, self.text()

    def image(self) -> tuple[Bytes, int, int, int, str, bool]:
        """What follows an Image's header: data, width, height, step, encoding and byte order."""
        height, width, encoding = self.word(), self.word(), self.text()
        big_endian, step = self.flag(), self.word()
        return self.data(), width, height, step, encoding, big_endian

    def _take(self, size: int) -> int:
        start, self._at = self._at, self._at + size
        if self._at > len(self._message):
            raise FrameError("the message is cut short. Check that the topic has only one type.")
        return start


def unpack_image(message: bytes | memoryview, topic: str, arrived_ns: int) -> Frame:
    reader = _Reader(message)
    stamp_ns, frame_id = reader.header()
    return Frame(Image.checked(*reader.image()), stamp_ns, frame_id, topic, arrived_ns)


def unpack_compressed(message: bytes, topic: str, arrived_ns: int) -> Frame:
    reader = _Reader(message)
    stamp_ns, frame_id = reader.header()
    format = reader.text()
    return Frame(decode(reader.data(), format), stamp_ns, frame_id, topic, arrived_ns)


def unpack_depth(message: bytes, compressed: bool) -> tuple[NDArray[Any], int, str]:
    """Integers in millimetres or floats in metres, and the stamp and frame_id."""
    reader = _Reader(message)
    stamp_ns, frame_id = reader.header()
    if not compressed:
        return depth_values(*reader.image()), stamp_ns, frame_id
    format = reader.text()
    return decode_depth(reader.data(), format), stamp_ns, frame_id


def unpack_header(message: bytes) -> tuple[int, str]:
    """The stamp and frame_id of any message that starts with a header."""
    return _Reader(message).header()


def carry_nanoseconds(message: bytes) -> bytes:
    """Moves whole seconds out of the stamp's nanosec: a bag's publisher cannot be corrected."""
    reader = _Reader(message)
    seconds, nanoseconds = reader.word("i"), reader.word()
    if nanoseconds < 10**9 or seconds + nanoseconds // 10**9 >= 2**31:
        return message
    stamp = divmod(seconds * 10**9 + nanoseconds, 10**9)
    return message[:4] + struct.pack(reader.order + "iI", *stamp) + message[12:]


def holds_depth(message: bytes, type: str, topic: str = "") -> bool:
    """Some drivers send millimetres as mono16, which only the topic's name tells from grey.

    So leave `topic` out where the user chose it for pictures, and give "depth" where for depth.
    """
    reader = _Reader(carry_nanoseconds(message))
    reader.header()
    if type == IMAGE:
        reader.word(), reader.word()
    encoding, name = reader.text(), topic.lower()
    if type != IMAGE and is_zstd(encoding):
        encoding = encoding_of(reader.data())
    named = "depth" in name and not _NOT_DISTANCE.search(name)
    return is_depth(encoding) or (named and encoding.lower().startswith("mono16"))


def base_topic(name: str) -> str:
    """The raw topic that image_transport made this one from, or else the name itself."""
    base, _, last = name.rpartition("/")
    return base if last in TRANSPORTS else name


UNPACKERS = {IMAGE: unpack_image, COMPRESSED_IMAGE: unpack_compressed}
