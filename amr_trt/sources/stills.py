"""Read one picture file, of a format whose size we can learn before decoding it."""

import re
import struct
from pathlib import Path

import numpy as np

from amr_trt.frames.errors import FrameError
from amr_trt.frames.frame import Bytes, Image
from amr_trt.sources import compressed, jpeg
from amr_trt.sources.pixels import check_bytes, decode_pixels, to_image

FORMATS = "JPEG, PNG, BMP, WebP, PGM or PPM"
# Pictures that we cannot read are listed too, so that a folder's are reported and not skipped.
PICTURE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".pgm", ".ppm", ".pnm"}
    | {".tif", ".tiff", ".gif", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".j2k", ".exr", ".hdr"}
    | {".pbm", ".pam", ".pfm", ".tga", ".qoi", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
)
_HEADER_BYTES = 1024
_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
_PNM = re.compile(rb"P[2356]" + (_GAP + rb"(\d{1,9})") * 3 + rb"\s")


def is_picture(path: Path) -> bool:
    """By its name, or else by its first bytes, as some recorders give files no suffix."""
    if path.suffix.lower() in PICTURE_SUFFIXES:
        return True
    if path.suffix.lower() in (".mjpg", ".mjpeg") or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(8).startswith((jpeg.MAGIC, compressed.PNG_MAGIC))
    except OSError:
        return False


def read_still(path: Path) -> Image:
    """A FrameError does not name the file, which the caller knows."""
    data = _load(path)
    start = data[:_HEADER_BYTES].tobytes()
    if start.startswith((jpeg.MAGIC, compressed.PNG_MAGIC)):
        return compressed.decode(data)
    kind, width, height = _measure(start)
    return to_image(decode_pixels(data, kind, width, height))


def _load(path: Path) -> Bytes:
    try:
        size = path.stat().st_size
        if not path.is_file() or not size:
            raise FrameError("the file is empty, or not an ordinary file. Copy it again.")
        check_bytes(size, "the file")
        with path.open("rb") as file:
            return np.frombuffer(file.read(size), np.uint8)
    except OSError as error:
        raise FrameError(
            f"the file cannot be read: {error.strerror}. Check its path and permissions."
        ) from None


def _measure(start: bytes) -> tuple[str, int, int]:
    """The format's name, the width and the height."""
    if pnm := _PNM.match(start):
        width, height, white = map(int, pnm.groups())
        if white not in (255, 65535):  # OpenCV would not scale it, and the picture would be dark.
            raise FrameError(f"the PNM's white is {white}, not 255 or 65535. Convert it to PNG.")
        return "PNM", width, height
    if len(start) >= 30:
        if start[:2] == b"BM" and start[14] >= 40:
            width, height = struct.unpack_from("<ii", start, 18)
            return "BMP", width, abs(height)
        if start[:4] == b"RIFF" and start[8:12] == b"WEBP":
            return "WebP", *_webp_size(start)
    raise FrameError(f"the file is not {FORMATS}. Convert it to one of them.")


def _webp_size(start: bytes) -> tuple[int, int]:
    chunk = start[12:16]
    if chunk == b"VP8L":
        (packed,) = struct.unpack_from("<I", start, 21)
        return (packed & 0x3FFF) + 1, (packed >> 14 & 0x3FFF) + 1
    if chunk == b"VP8X":
        if start[20] & 0x02:
            raise FrameError("the WebP is an animation. Convert it to a video.")
        width, height = (int.from_bytes(start[at : at + 3], "little") for at in (24, 27))
        return width + 1, height + 1
    width, height = struct.unpack_from("<HH", start, 26)
    return width & 0x3FFF, height & 0x3FFF
