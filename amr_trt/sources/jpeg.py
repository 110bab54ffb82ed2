"""Tell a whole JPEG from a damaged one.

libjpeg paints what is missing grey and only prints a warning, which OpenCV does not pass on. JPEG
has no checksum, so a few changed bits cannot be found; lost data can.
"""

import struct
from dataclasses import dataclass

import cv2
import numpy as np

from amr_trt.frames.errors import FrameError
from amr_trt.frames.frame import Bytes

MAGIC = b"\xff\xd8\xff"

_BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_HUFFMAN_TABLE, _END, _SCAN, _QUANTISATION, _RESTART_INTERVAL = 0xC4, 0xD9, 0xDA, 0xDB, 0xDD
_FIRST_RESTART, _LAST_RESTART = 0xD0, 0xD7
_OTHER_CODINGS = frozenset(range(0xC3, 0xD0)) - {_HUFFMAN_TABLE}
_BETWEEN_SCANS = frozenset({_HUFFMAN_TABLE, _SCAN, _QUANTISATION, _RESTART_INTERVAL, 0xFE})
_MAX_SEGMENTS = 4096
_GREY = 128
# Longer than libjpeg reads ahead, and free of markers.
_PADDING = np.full(256, 0x55, np.uint8)


@dataclass(frozen=True, slots=True)
class Jpeg:
    width: int
    height: int
    single_scan: bool
    restarts: int  # How many restart markers a single scan must hold.
    scan_start: int


def damaged(how: str) -> FrameError:
    return FrameError(f"the JPEG is {how}. Check the camera, its link, or the file's copy.")


def read_header(data: Bytes) -> Jpeg:
    try:
        return _read_header(data.data)
    except (struct.error, IndexError):
        raise damaged("cut short in its header") from None


def _read_header(view: memoryview) -> Jpeg:
    at, interval, frame_at, coding = 2, 0, 0, 0
    for _ in range(_MAX_SEGMENTS):
        lead, marker, length = struct.unpack_from(">BBH", view, at)
        if lead != 0xFF or marker in (0x00, 0xFF):  # Cameras pad between segments.
            at += 1
            continue
        if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE) and not frame_at:
            frame_at, coding = at + 4, marker
        elif marker in _OTHER_CODINGS:
            raise FrameError("the JPEG is lossless or arithmetic-coded. Send a baseline JPEG.")
        elif marker == _RESTART_INTERVAL:
            (interval,) = struct.unpack_from(">H", view, at + 4)
        elif marker == _SCAN and frame_at:
            bits, height, width, channels = struct.unpack_from(">BHHB", view, frame_at)
            if bits != 8:
                raise FrameError(f"the JPEG has {bits} bits a sample. Send an 8-bit JPEG.")
            sampling = [view[frame_at + 7 + 3 * channel] for channel in range(channels)]
            single_scan = coding != _PROGRESSIVE and view[at + 4] == channels
            restarts = (_units(width, height, sampling) - 1) // interval if interval else 0
            return Jpeg(width, height, single_scan, restarts, at + 2 + length)
        at += 2 + length
    raise damaged("corrupt in its header")


def _units(width: int, height: int, sampling: list[int]) -> int:
    """How many groups of blocks cover the picture. A lone channel's sampling does not count."""
    factors = [0x11, *sampling] if len(sampling) > 1 else [0x11]
    across = 8 * max(factor >> 4 for factor in factors)
    down = 8 * max(factor & 15 for factor in factors)
    return -(-width // across) * -(-height // down)


def find_end(data: Bytes, jpeg: Jpeg) -> int:
    """Where the end marker is, having checked the markers before it. What follows is padding."""
    places = np.flatnonzero(data[jpeg.scan_start : -1] == 0xFF) + jpeg.scan_start
    codes = data[places + 1]
    is_restart = (codes >= _FIRST_RESTART) & (codes <= _LAST_RESTART)
    resume = 0
    for index in np.flatnonzero((codes != 0x00) & (codes != 0xFF) & ~is_restart)[:_MAX_SEGMENTS]:
        at, code = int(places[index]), int(codes[index])
        if at < resume:
            continue
        if code == _END:
            if jpeg.single_scan:
                _check_restarts(codes[:index][is_restart[:index]], jpeg.restarts)
            return at
        # Some webcams put their own notes after the scan.
        if not (0xE0 <= code <= 0xEF or code == 0xFE) and (
            jpeg.single_scan or code not in _BETWEEN_SCANS
        ):
            raise damaged(f"corrupt at byte {at}")
        resume = at + 2 + int.from_bytes(data[at + 2 : at + 4].tobytes(), "big")
    raise damaged(f"cut short: its {data.size} bytes have no end marker")


def _check_restarts(found: Bytes, expected: int) -> None:
    in_order = np.array_equal(found, _FIRST_RESTART + np.arange(found.size) % 8)
    # Some encoders close the last interval too.
    if not (in_order and expected <= found.size <= expected + 1):
        raise damaged("corrupt: part of its picture is missing")


def check_filled(data: Bytes, end: int, pixels: Bytes) -> None:
    """A decoder that runs out of data leaves the last pixels grey.

    A whole picture can end in grey too, but then more data does not change it.
    """
    if pixels[-1, -4:].tobytes().strip(bytes([_GREY])):
        return
    again = cv2.imdecode(np.concatenate([data[:end], _PADDING]), cv2.IMREAD_UNCHANGED)
    if again is None or not np.array_equal(again, pixels):
        raise damaged("corrupt: its data ends before its picture does")
