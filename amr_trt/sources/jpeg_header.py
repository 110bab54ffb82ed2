"""What a JPEG says about itself before its first scan."""

import struct
from dataclasses import dataclass

from amr_trt.frames.errors import FrameError
from amr_trt.frames.frame import Bytes

_BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_HUFFMAN_TABLES, _SCAN, _RESTART_INTERVAL = 0xC4, 0xDA, 0xDD
_APP1, EXIF_NAME = 0xE1, b"Exif\0\0"
_OTHER_CODINGS = frozenset(range(0xC3, 0xD0)) - {_HUFFMAN_TABLES}
MAX_SEGMENTS = 4096


@dataclass(frozen=True, slots=True)
class Jpeg:
    """A scan is coded in units, each a few blocks, with a restart marker every `interval` units."""

    width: int
    height: int
    unit_width: int
    unit_height: int
    interval: int
    scan_start: int
    single_scan: bool
    grey: bool
    exif: memoryview  # Empty if it has none.
    zeros_are_flat: bool  # Whether zero bytes are its code for a flat area.

    @property
    def units_across(self) -> int:
        return -(-self.width // self.unit_width)

    @property
    def units(self) -> int:
        return self.units_across * -(-self.height // self.unit_height)


def damaged(how: str) -> FrameError:
    return FrameError(f"the JPEG is {how}. Check the camera, its link, or the file's copy.")


def read_header(data: Bytes) -> Jpeg:
    try:
        return _read_header(data.data)
    except (struct.error, IndexError):
        raise damaged("cut short in its header") from None


def _read_header(view: memoryview) -> Jpeg:
    at, interval, frame_at, coding = 2, 0, 0, 0
    commonest: list[int] = []
    exif = view[:0]
    for _ in range(MAX_SEGMENTS):
        lead, marker, length = struct.unpack_from(">BBH", view, at)
        if lead != 0xFF or marker in (0x00, 0xFF):  # Cameras pad between segments.
            at += 1
            continue
        if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE) and not frame_at:
            frame_at, coding = at + 4, marker
        elif marker in _OTHER_CODINGS:
            raise FrameError("the JPEG is lossless or arithmetic-coded. Send a baseline JPEG.")
        elif marker == _HUFFMAN_TABLES:
            commonest += _commonest_ac_symbols(view[at + 4 : at + 2 + length])
        elif marker == _APP1 and not exif and view[at + 4 : at + 10] == EXIF_NAME:
            exif = view[at + 4 : at + 2 + length]
        elif marker == _RESTART_INTERVAL:
            (interval,) = struct.unpack_from(">H", view, at + 4)
        elif marker == _SCAN and frame_at:
            bits, height, width, channels = struct.unpack_from(">BHHB", view, frame_at)
            if bits != 8:
                raise FrameError(f"the JPEG has {bits} bits a sample. Send an 8-bit JPEG.")
            # A lone channel's sampling factors do not count.
            sampling = [view[frame_at + 7 + 3 * n] for n in range(channels) if channels > 1]
            return Jpeg(
                width,
                height,
                unit_width=8 * max([1, *(factors >> 4 for factors in sampling)]),
                unit_height=8 * max([1, *(factors & 15 for factors in sampling)]),
                interval=interval,
                scan_start=at + 2 + length,
                single_scan=coding != _PROGRESSIVE and view[at + 4] == channels,
                grey=channels == 1,
                exif=exif,
                zeros_are_flat=set(commonest) == {0},
            )
        at += 2 + length
    raise damaged("corrupt in its header")


def _commonest_ac_symbols(tables: memoryview) -> list[int]:
    """What each AC table's code of all zeros stands for. Symbol 0 ends a block."""
    symbols, at = [], 0
    while at + 17 < len(tables):
        if tables[at] >> 4:
            symbols.append(tables[at + 17])
        at += 17 + sum(tables[at + 1 : at + 17])
    return symbols
