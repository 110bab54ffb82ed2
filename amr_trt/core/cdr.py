"""ROS 2 messages as bytes, read and written with no ROS.

Building a typed message takes longer than inference, and reading one copies its pixels.
"""

import struct

import numpy as np

from amr_trt.core.encodings import ENCODINGS
from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes

PREAMBLE = b"\0\1\0\0"  # Little-endian CDR. Offsets count from its end.
STAMP = struct.Struct("<iI")
MAX_TEXT_BYTES = 1024  # Each detection repeats the frame_id.
_PLAIN_CDR = (b"\0\0", b"\0\1", b"\0\6", b"\0\7")  # Versions 1 and 2 lay these messages out alike.


class CdrReader:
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

    def _take(self, size: int) -> int:
        start, self._at = self._at, self._at + size
        if self._at > len(self._message):
            raise FrameError("the message is cut short. Check that the topic has only one type.")
        return start


class CdrWriter:
    def __init__(self) -> None:
        self._body = bytearray()

    def numbers(self, layout: str, *values: float) -> "CdrWriter":
        """`layout` is as for `struct`. It is aligned for its first field, which is its largest."""
        self._body += bytes(
            -len(self._body) % struct.calcsize("<" + layout.lstrip("0123456789")[0])
        )
        self._body += struct.pack("<" + layout, *values)
        return self

    def text(self, text: str) -> "CdrWriter":
        encoded = text.encode(errors="surrogateescape") + b"\0"
        self.numbers("I", len(encoded))._body += encoded
        return self

    def header(self, stamp_ns: int, frame_id: str) -> "CdrWriter":
        return self.numbers("iI", *divmod(stamp_ns, 10**9)).text(frame_id)

    def finish(self, tail: Bytes | None = None) -> bytes:
        """`tail` is a last field of bytes, which is copied only once."""
        if tail is None:
            return PREAMBLE + self._body
        return b"".join((PREAMBLE, self.numbers("I", tail.size)._body, tail.data))


def pack_image(frame: Frame) -> bytes:
    """As a `sensor_msgs/Image`."""
    image = frame.image
    encoding = next(name for name, layout in ENCODINGS.items() if layout is image.layout)
    writer = CdrWriter().header(frame.stamp_ns, frame.frame_id)
    writer.numbers("II", image.height, image.width).text(encoding).numbers("?", image.big_endian)
    return writer.numbers("I", image.step).finish(image.data)
