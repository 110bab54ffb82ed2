"""ROS 2 messages as bytes, read and written with no ROS.

Building a typed message takes longer than inference, and reading one copies its pixels. Each task
and sensor lists its messages' fields to the reader and the writer here, which alone know the byte
order, the alignment and how texts and stamps are laid out.
"""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.encodings import ENCODINGS
from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes

STAMP_BYTES = slice(4, 12)  # Where the stamp is in a message that starts with a header.
_PREAMBLE = b"\0\1\0\0"  # Little-endian CDR. Offsets count from its end.
_PLAIN_CDR = (b"\0\0", b"\0\1", b"\0\6", b"\0\7")  # Versions 1 and 2 lay these messages out alike.
_STAMP = struct.Struct("<iI")
_MAX_TEXT_BYTES = 1024  # Each detection repeats the frame_id.


class CdrReader:
    """Gives a message's fields in order, or else raises `FrameError`."""

    def __init__(self, message: bytes | memoryview) -> None:
        if bytes(message[:2]) not in _PLAIN_CDR:
            raise FrameError("the message is not plain CDR. Check the publisher's middleware.")
        self._message, self._at = message, 4
        self.order = "<" if message[1] & 1 else ">"

    def word(self, kind: str = "I") -> int:
        self._at += -self._at % 4
        value: int = struct.unpack_from(self.order + kind, self._message, self._take(4))[0]
        return value

    def real(self) -> float:
        """A float32."""
        return self.word("f")

    def byte(self) -> int:
        return self._message[self._take(1)]

    def flag(self) -> bool:
        return self.byte() != 0

    def text(self) -> str:
        size = self.word()
        if size > _MAX_TEXT_BYTES:
            raise FrameError(
                f"the message has a text of {size} bytes, over the limit of {_MAX_TEXT_BYTES}. "
                "Shorten its frame_id or encoding."
            )
        start = self._take(size)
        return str(self._message[start : start + max(size - 1, 0)], "utf-8", "surrogateescape")

    def data(self, item_bytes: int = 1) -> Bytes:
        size = self.word() * item_bytes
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
    """Takes a message's fields in order.

    Where that is too slow for every frame, write the pieces that repeat once and keep them, and
    give them to `join_pieces`. `offset` is how far past a multiple of 8 such a piece will start.
    """

    def __init__(self, offset: int = 0) -> None:
        self._offset, self._body = offset, bytearray()

    def align(self, size: int) -> "CdrWriter":
        """Pads for a next field of `size` bytes."""
        self._body += bytes(-(self._offset + len(self._body)) % size)
        return self

    def numbers(self, layout: str, *values: float) -> "CdrWriter":
        """`layout` is as for `struct`. It is aligned for its first field, which is its largest."""
        self.align(struct.calcsize("<" + layout.lstrip("0123456789")[0]))
        self._body += struct.pack("<" + layout, *values)
        return self

    def text(self, text: str) -> "CdrWriter":
        encoded = text.encode(errors="surrogateescape") + b"\0"
        self.numbers("I", len(encoded))
        self._body += encoded
        return self

    def header(self, stamp_ns: int, frame_id: str) -> "CdrWriter":
        self.align(4)
        self._body += pack_stamp(stamp_ns)
        return self.text(frame_id)

    def piece(self) -> bytes:
        return bytes(self._body)

    def finish(self, tail: Bytes | None = None) -> bytes:
        """The whole message. `tail` is a last field of bytes, which is copied only once."""
        if tail is None:
            return _PREAMBLE + self._body
        self.numbers("I", tail.size)
        return b"".join((_PREAMBLE, self._body, tail.data))


def pack_stamp(stamp_ns: int) -> bytes:
    """A piece of 8 bytes, so the offset is the same after it as before."""
    return _STAMP.pack(*divmod(stamp_ns, 10**9))


def numbers_packer(layout: str) -> Callable[..., bytes]:
    """Makes pieces as `CdrWriter.numbers` would, but the piece before must do the aligning."""
    return struct.Struct("<" + layout).pack


def join_pieces(pieces: list[bytes]) -> bytes:
    """The whole message. It uses up `pieces`, to save a copy."""
    pieces.insert(0, _PREAMBLE)
    return b"".join(pieces)


def unpack_header(message: bytes) -> tuple[int, str]:
    """The stamp and frame_id of any message that starts with a header."""
    return CdrReader(message).header()


def carry_nanoseconds(message: bytes) -> bytes:
    """Moves whole seconds out of the stamp's nanosec: a bag's publisher cannot be corrected."""
    reader = CdrReader(message)
    seconds, nanoseconds = reader.word("i"), reader.word()
    if nanoseconds < 10**9 or seconds + nanoseconds // 10**9 >= 2**31:
        return message
    stamp = struct.pack(reader.order + "iI", *divmod(seconds * 10**9 + nanoseconds, 10**9))
    return message[: STAMP_BYTES.start] + stamp + message[STAMP_BYTES.stop :]


def pack_image(frame: Frame) -> bytes:
    """As a `sensor_msgs/Image`."""
    image = frame.image
    encoding = next(name for name, layout in ENCODINGS.items() if layout is image.layout)
    writer = CdrWriter().header(frame.stamp_ns, frame.frame_id)
    writer.numbers("II", image.height, image.width).text(encoding).numbers("?", image.big_endian)
    return writer.numbers("I", image.step).finish(image.data)


def pack_pixels(frame: Frame, pixels: NDArray[Any]) -> memoryview:
    """A result that has a byte or a float32 for each pixel, as a `sensor_msgs/Image`.

    Pixels that lie in that very message already, as a `ResultImage`'s do, are not copied.
    """
    start = image_start(frame.stamp_ns, frame.frame_id, pixels.shape, pixels.itemsize)
    whole = pixels.base
    if isinstance(whole, np.ndarray) and whole.shape == (len(start) + pixels.nbytes,):
        ready = memoryview(whole.data)
        if pixels.flags.c_contiguous and ready[: len(start)] == start:
            return ready
    return memoryview(b"".join((start, np.ascontiguousarray(pixels).data)))


def image_start(stamp_ns: int, frame_id: str, shape: tuple[int, ...], pixel_bytes: int) -> bytes:
    """All of such a message that comes before its pixels."""
    return _PREAMBLE + pack_stamp(stamp_ns) + _image_fields(frame_id, shape, pixel_bytes)


@lru_cache(maxsize=64)
def _image_fields(frame_id: str, shape: tuple[int, ...], pixel_bytes: int) -> bytes:
    """What is between an image's stamp and its pixels."""
    height, width = shape
    writer = CdrWriter().text(frame_id).numbers("II", height, width)
    writer.text({1: "mono8", 4: "32FC1"}[pixel_bytes]).numbers("?", False)
    return writer.numbers("II", width * pixel_bytes, height * width * pixel_bytes).piece()
