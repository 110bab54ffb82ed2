"""Decode a TIFF, and read the tags of a TIFF or of an EXIF block, which has the same layout."""

import io
import struct
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from amr_trt.core.errors import FrameError
from amr_trt.core.image import Bytes, check_size
from amr_trt.sensors.camera.pixels import check_bytes, corrupt, decode_pixels

MAGICS = (b"II*\0", b"MM\0*")
ORIENTATION = 274
_KIND, _WIDTH, _HEIGHT, _BITS, _COLOURS, _CHANNELS, _PLANES = 254, 256, 257, 258, 262, 277, 284
_TILE_WIDTH, _TILE_HEIGHT = 322, 323
_THUMBNAIL = 1  # A bit of the kind.
_GREY, _RGB = 1, 2
_WHOLE_NUMBERS = {1: "B", 3: "H", 4: "I"}
_ENTRY_BYTES = 12


class Tags:
    """The first number of each tag of one page, by default the first page."""

    def __init__(self, data: memoryview, start: int = 0) -> None:
        self._order = order = "<" if bytes(data[:2]) == b"II" else ">"
        self._data = data
        self._places: dict[int, tuple[str, int]] = {}
        start = start or self._number("I", 4)
        end = start + 2 + _ENTRY_BYTES * self._number("H", start)
        self._next_at = end
        for at in range(start + 2, end, _ENTRY_BYTES):
            tag, kind = self._number("H", at), self._number("H", at + 2)
            if code := _WHOLE_NUMBERS.get(kind):
                inline = self._number("I", at + 4) * struct.calcsize(order + code) <= 4
                place = code, at + 8 if inline else self._number("I", at + 8)
                self._places.setdefault(tag, place)

    def get(self, tag: int, default: int) -> int:
        return self._number(*self._places[tag]) if tag in self._places else default

    def next_page(self) -> "Tags | None":
        start = self._number("I", self._next_at)
        return Tags(self._data, start) if start else None

    def changed(self, tag: int, value: int) -> Bytes:
        """A copy of all the data, with another value for a tag that is there."""
        copy, (code, at) = np.array(self._data), self._places[tag]
        struct.pack_into(self._order + code, copy.data, at, value)
        return copy

    def _number(self, code: str, at: int) -> int:
        try:
            number: int = struct.unpack_from(self._order + code, self._data, at)[0]
        except struct.error:
            raise corrupt("TIFF") from None
        return number


def decode_tiff(data: Bytes) -> NDArray[Any]:
    """As it is stored, whatever its orientation tag says."""
    tags = Tags(data.data)
    width, height, bits = tags.get(_WIDTH, 0), tags.get(_HEIGHT, 0), tags.get(_BITS, 1)
    check_size(width, height)
    channels, tile_pixels = (
        tags.get(_CHANNELS, 1),
        tags.get(_TILE_WIDTH, 0) * tags.get(_TILE_HEIGHT, 0),
    )
    size = max(width * height, tile_pixels) * channels * -(-bits // 8)
    check_bytes(size, f"the {width}x{height} TIFF, once decoded,")
    if (page := tags.next_page()) and not page.get(_KIND, 0) & _THUMBNAIL:
        raise FrameError("the TIFF has several pages. Save each as a file of its own.")
    if tags.get(ORIENTATION, 1) != 1:  # Decoders would turn it, and not all in the same way.
        data = tags.changed(ORIENTATION, 1)
    if bits <= 8:
        return _decode_bytes(data, width, height)
    colours, in_planes = tags.get(_COLOURS, _GREY), tags.get(_PLANES, 1) != 1
    if (colours, channels) != (_GREY, 1) and (colours != _RGB or in_planes):  # OpenCV misreads it.
        raise FrameError(f"the {bits}-bit TIFF is not plain grey or RGB. Convert it to PNG.")
    return decode_pixels(data, "TIFF", width, height)


def _decode_bytes(data: Bytes, width: int, height: int) -> NDArray[Any]:
    """By Pillow, since OpenCV passes over the damaged strips of an 8-bit TIFF."""
    from PIL import Image  # It is slow to import.

    try:
        with Image.open(io.BytesIO(data.data), formats=["TIFF"]) as picture:
            if picture.size == (width, height):
                grey = picture.mode in ("1", "L", "LA")
                pixels = np.asarray(picture.convert("L" if grey else "RGB"))
                return pixels if grey else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    except Exception:  # Bad tags make Pillow raise almost any type.
        pass
    raise corrupt(f"{width}x{height} TIFF")
